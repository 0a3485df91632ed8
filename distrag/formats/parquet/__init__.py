"""Parquet files with a column of lists."""
