"""The cloud-init text that ``EC2Cluster`` gives a machine, rendered with no cluster.

Making a cluster would look up credentials.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import dask
import yaml
from distributed import Security

from dask_gpusetup.deploy._job_shape import manager_module
from dask_gpusetup.errors import ConfigError

MOST_BYTES = 16_384
_MODULE = "dask_cloudprovider.generic.vmcluster"
# The longest address, and a margin, since the real TLS keys may be a little longer.
_ADDRESS, _SPARE_BYTES = "tls://255.255.255.255:65535", 32


def _render(**fields: Any) -> str:
    cluster = manager_module(_MODULE, "dask-cloudprovider").VMCluster
    return str(cluster.render_cloud_init(SimpleNamespace(debug=False), **fields))


def driver_commands() -> list[str]:
    """The commands with which dask-cloudprovider installs NVIDIA's driver."""

    def commands(gpu_instance: bool) -> list[str]:
        text = _render(bootstrap=True, gpu_instance=gpu_instance)
        return list(yaml.safe_load(text)["runcmd"][:-1])  # the last starts Dask

    return commands(True)[len(commands(False)) :]


def check_size(options: Mapping[str, Any], gpu_instance: bool) -> None:
    """Raise if a worker's user data, which is the longest, would be too big for EC2."""
    size = len(_for_worker(options, gpu_instance).encode()) + _SPARE_BYTES
    if size > MOST_BYTES:
        raise ConfigError(
            f"A worker's user data would be {size} bytes, and EC2 takes {MOST_BYTES}. "
            "It holds the set-up, env_vars, extra_bootstrap, TLS keys and Dask's "
            "config. Shorten those, give the scheduler the workers' instance type, or "
            "pass bootstrap=False with an ami that has Docker and the driver."
        )


def _for_worker(options: Mapping[str, Any], gpu_instance: bool) -> str:
    module = manager_module(_MODULE, "dask-cloudprovider")

    def given(name: str) -> Any:
        key = f"cloudprovider.ec2.{name}"
        return dask.config.get(key, None, override_with=options.get(name))

    with dask.config.set(_tls_config(options.get("security", True))):
        config = module.serialize_custom_config()
    name = "dask-12345678-worker-12345678"
    spec = {
        "cls": options["worker_class"],
        "opts": {**options["worker_options"], "name": name},
    }
    return _render(
        command=f'env DASK_INTERNAL_INHERIT_CONFIG="{config}" python -m '
        f"distributed.cli.dask_spec {_ADDRESS} --spec ''{json.dumps(spec)}''",
        image=given("docker_image"),
        bootstrap=given("bootstrap"),
        auto_shutdown=True,
        gpu_instance=gpu_instance,
        env_vars=options["env_vars"],
        docker_args=options.get("docker_args"),
        extra_bootstrap=options.get("extra_bootstrap"),
    )


def _tls_config(security: Any) -> dict[str, Any]:
    """What the cluster adds to Dask's config, all of which it sends."""
    if security is True:
        manager_module("cryptography", "cryptography")
        security = Security.temporary()
    if not getattr(security, "require_encryption", False):
        return {}
    config = {"default-scheme": "tls", "require-encryption": True}
    config["tls.ca-file"] = security.tls_ca_file
    for role in ("scheduler", "worker", "client"):
        for part in ("key", "cert"):
            config[f"tls.{role}.{part}"] = getattr(security, f"tls_{role}_{part}")
    return {f"distributed.comm.{key}": value for key, value in config.items()}
