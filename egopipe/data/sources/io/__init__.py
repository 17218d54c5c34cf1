"""Readers for the file types that formats are made of: videos, images, parquet, zarr and CSV."""
