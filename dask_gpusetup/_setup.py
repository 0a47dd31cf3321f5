"""Where pickles from version 0.1 look for `GPUSetup`."""

from dask_gpusetup.routes.setup import GPUSetup as GPUSetup
