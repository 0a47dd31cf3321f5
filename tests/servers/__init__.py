"""Real servers for tests, each inside a host of its own: see `host.py`."""
