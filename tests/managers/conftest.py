import pytest

from tests.servers.host import Host
from tests.servers.kubernetes import kubernetes  # noqa: F401
from tests.servers.slurm import slurm  # noqa: F401


@pytest.fixture
def host(simulator, tmp_path):
    return Host(tmp_path)
