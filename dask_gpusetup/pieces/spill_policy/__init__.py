"""The `SpillPolicy` piece."""
