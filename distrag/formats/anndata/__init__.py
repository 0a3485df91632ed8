"""AnnData, in ``.h5ad`` files and in Zarr."""
