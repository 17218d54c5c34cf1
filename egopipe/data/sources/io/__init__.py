"""Reading the kinds of file that formats are made of: videos, images, parquet, zarr and CSV."""
