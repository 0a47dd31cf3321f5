"""Where pickles from version 0.1 look for `GPUSetup`."""

from dask_gpusetup.settings.setup import GPUSetup as GPUSetup
