"""The `HealthCheck` piece.

`supervisor` runs the checks: of the CUDA context, of the hardware (`card`), and of
memory (`leaks`, `growth`). After a fault, `recovery` closes the worker, and `verdict`
decides which tasks fail. `renewal` replaces a worker that is still healthy.
"""
