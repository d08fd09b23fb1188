"""From conversations to packed Parquet."""
