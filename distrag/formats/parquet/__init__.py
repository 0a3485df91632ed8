"""Parquet files with columns of lists."""
