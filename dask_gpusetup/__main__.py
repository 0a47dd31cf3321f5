"""``python -m dask_gpusetup``, which is how dask-jobqueue runs a ``worker_command``."""

from dask_gpusetup.cli import gpusetup

gpusetup()
