"""Options that older releases of dask-cuda had, and what to do without them."""

from __future__ import annotations

from dask_gpusetup.errors import ConfigError

_JIT_UNSPILL = (
    "Remove it: results are spilled whole, and come back when a task reads them. "
    "For cuDF's finer spilling, use enable_cudf_spill=True (--enable-cudf-spill)"
)
_NET_DEVICES = (
    "Remove it, and UCX pairs each GPU with a network card. To name one yourself, set "
    "UCX_NET_DEVICES, or use UCXConfig(environment={'UCX_NET_DEVICES': 'mlx5_0:1'})"
)
_ADVICE = {
    "jit_unspill": _JIT_UNSPILL,
    "enable_jit_unspill": _JIT_UNSPILL,
    "disable_jit_unspill": _JIT_UNSPILL,
    "shared_filesystem": "Remove it: it served only JIT-Unspill",
    "no_shared_filesystem": "Remove it: it served only JIT-Unspill",
    "ucx_net_devices": _NET_DEVICES,
    "net_devices": _NET_DEVICES,
}


def refuse_dropped(option: str) -> None:
    """Raise `ConfigError` if dask-cuda has dropped this keyword or flag."""
    if advice := _ADVICE.get(option.lstrip("-").replace("-", "_")):
        raise ConfigError(f"dask-cuda dropped the option {option!r}. {advice}.")
