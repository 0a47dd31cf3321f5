"""A dask-gateway server, whose backend starts local processes."""

from contextlib import contextmanager
from pathlib import Path
from urllib.request import urlopen

import pytest

from tests.servers import host

_CONFIG = """
c.DaskGateway.address = "127.0.0.1:8001"
c.Proxy.address = "127.0.0.1:8000"
c.DaskGateway.backend_class = "dask_gateway_server.backends.local.UnsafeLocalBackend"
c.LocalBackend.clusters_directory = {directory!r}
c.LocalBackend.inherited_environment = {inherited!r}
c.LocalBackend.cluster_start_timeout = c.LocalBackend.worker_start_timeout = {timeout}
"""


@pytest.fixture
def gateway(simulator, tmp_path):
    """A `Host` whose ``run(function)`` calls ``function(start)``.

    ``start(config)`` starts the server with those further lines in its configuration
    file, and returns a ``dask_gateway.Gateway``.
    """
    host.need_package("dask_gateway", "dask-gateway")
    host.need_package("dask_gateway_server", "dask-gateway-server[local]")
    names = [*simulator.env, "PATH", "PYTHONPATH", "DASK_TEMPORARY_DIRECTORY"]
    return host.Host(tmp_path, lambda directory: _starter(directory, names))


@contextmanager
def _starter(directory, inherited):
    def start(config):
        from dask_gateway import Gateway

        base = _CONFIG.format(
            directory=str(directory), inherited=inherited, timeout=host.TIMEOUT
        )
        Path("config.py").write_text(base + config)
        server = host.start("gateway", "dask-gateway-server", "-f", "config.py")
        host.wait_for(_answers, "the gateway", server)
        return Gateway("http://127.0.0.1:8000")

    yield start


def _answers():
    try:
        with urlopen("http://127.0.0.1:8000/api/health", timeout=60):
            return True
    except OSError:
        return False
