"""From Spark columns to Arrow blocks to device arrays."""
