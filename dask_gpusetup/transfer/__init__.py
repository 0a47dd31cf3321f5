"""Device values on the wire."""
