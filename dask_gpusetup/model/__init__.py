"""The values that describe a set-up. Nothing here acts on a worker."""
