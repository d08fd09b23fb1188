"""Packed Parquet on disk, and the index that makes its rows quick to reach."""
