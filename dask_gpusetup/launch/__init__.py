"""Start a worker for each GPU of this host."""
