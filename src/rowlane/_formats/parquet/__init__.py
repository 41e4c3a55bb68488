"""Parquet files. Our kernels decode the pages that common writers produce, and pyarrow the rest."""

from rowlane._formats.parquet.reader import ParquetReader

__all__ = ["ParquetReader"]
