"""AnnData, in ``.h5ad`` files and Zarr folders."""
