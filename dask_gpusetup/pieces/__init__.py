"""The built-in pieces. Import them from ``dask_gpusetup``."""
