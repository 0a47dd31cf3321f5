"""The `HealthCheck` piece."""
