"""Whether a cluster's protocol has the transports that its set-up asks for."""

from __future__ import annotations

import re
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import dask

from dask_gpusetup.errors import ConfigError
from dask_gpusetup.pieces.ucx_config.comms import check_protocol
from dask_gpusetup.routes.setup import GPUSetup


def check_options(setup: GPUSetup, own: Mapping[str, Any]) -> None:
    """Check a cluster's keywords. If they name no protocol, only warn.

    The caller may yet pass one to the cluster, beside the keywords that it gets back.
    """
    scheduler = own.get("scheduler_options") or {}
    in_host = str(scheduler.get("host") or "").rpartition("://")[0]
    if stated := own.get("protocol") or scheduler.get("protocol") or in_host:
        check_command(setup, [stated] if isinstance(stated, str) else stated)
        return
    try:
        check_protocol(setup, dask.config.get("distributed.comm.default-scheme"))
    except ConfigError as error:
        warnings.warn(f"Unless the scheduler is on UCX: {error}", stacklevel=3)


def check_command(setup: GPUSetup, words: Iterable[object]) -> None:
    """Check the words of a command and its variables, which by default mean TCP."""
    found = re.findall(r"(?<![^\s=,])(ucxx?|tls)(?![^\s:,])", " ".join(map(str, words)))
    if not any(name.startswith("ucx") for name in found):
        check_protocol(setup, found[0] if found else "tcp")
