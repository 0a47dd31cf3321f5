"""The device tier: a mapping over a worker's own store."""
