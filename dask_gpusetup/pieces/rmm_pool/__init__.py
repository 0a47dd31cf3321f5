"""The `RMMPool` piece."""
