"""``python -m dask_gpusetup.cli``, as dask-cuda's users write it."""

from dask_gpusetup.cli import gpusetup

gpusetup()
