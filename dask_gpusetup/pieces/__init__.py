"""The built-in pieces. Import them from ``dask_gpusetup``."""

import sys

from dask_gpusetup import values
from dask_gpusetup.pieces import (
    cpu_affinity,
    device_assignment,
    pre_import,
    resource_tags,
)
from dask_gpusetup.pieces.cuda_context import piece as cuda_context_piece
from dask_gpusetup.pieces.rmm_pool import piece as rmm_pool_piece
from dask_gpusetup.pieces.spill_policy import piece as spill_policy_piece
from dask_gpusetup.pieces.ucx_config import piece as ucx_config_piece

# A client of version 0.1 pickles its pieces under these names.
for _name, _module in {
    "_cpu_affinity": cpu_affinity,
    "_cuda_context": cuda_context_piece,
    "_device_assignment": device_assignment,
    "_pre_import": pre_import,
    "_resource_tags": resource_tags,
    "_rmm_pool": rmm_pool_piece,
    "_spill_policy": spill_policy_piece,
    "_ucx_config": ucx_config_piece,
    "_values": values,
}.items():
    sys.modules[f"{__name__}.{_name}"] = _module
