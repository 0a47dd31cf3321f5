"""The `MemoryShare` piece."""
