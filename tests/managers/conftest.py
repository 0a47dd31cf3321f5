import pytest

from tests.servers.gateway import gateway  # noqa: F401
from tests.servers.host import Host
from tests.servers.kubernetes import kubernetes  # noqa: F401
from tests.servers.slurm import slurm  # noqa: F401
from tests.servers.sshd import sshd  # noqa: F401

pytest.register_assert_rewrite("tests.managers.evidence")


@pytest.fixture
def host(simulator, tmp_path):
    return Host(tmp_path)
