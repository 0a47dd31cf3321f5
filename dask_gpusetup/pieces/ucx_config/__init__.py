"""The `UCXConfig` piece."""
