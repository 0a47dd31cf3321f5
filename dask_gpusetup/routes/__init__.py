"""The ways by which a set-up reaches a worker."""
