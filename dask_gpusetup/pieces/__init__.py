"""The pieces, and what puts them in force. Import them from ``dask_gpusetup``."""
