"""Turn calls into Dask tasks and run them. Nothing here knows about plans."""
