"""Gateway, SSH and MPI, each on the real thing."""

import pickle
import subprocess
import sys
from pathlib import Path

import pytest
from distributed import Client, SpecCluster, SSHCluster
from distributed.system import MEMORY_LIMIT

from dask_gpusetup import DeviceAssignment, deploy
from tests.managers.evidence import AWKWARD, SETUP, check, gather
from tests.servers.host import need, need_package

pytestmark = pytest.mark.slow

_GATEWAY_CONFIG = """
from dask_gateway_server.options import Options
from dask_gpusetup import DeviceAssignment, GPUSetup, deploy
from tests.managers.evidence import SETUP

profiles = {"cpu": GPUSetup.from_profile("cpu"), "tagged": SETUP}
c.Backend.cluster_options = Options(
    deploy.gateway.profile_option(profiles),
    handler=lambda chosen: deploy.gateway.options(
        chosen.gpu_profile, worker_cores=2, environment={"OWN": "kept"}
    ),
)
"""


def _through_gateway(start):
    with start(_GATEWAY_CONFIG) as gateway:
        # A refused new_cluster() leaves garbage whose __del__ deadlocks the client.
        with pytest.raises(ValueError, match="not a valid option"):
            gateway.submit(gpu_profile="profile.yaml")
        with gateway.new_cluster(gpu_profile="tagged") as cluster:
            cluster.scale(2)
            with cluster.get_client() as client:
                return gather(client, 2)


def test_a_gateway_starts_workers_with_the_chosen_profile(gateway, simulator):
    for worker in check(gateway.run(_through_gateway), simulator.uuids[:2]):
        assert (worker["threads"], worker["env"]["OWN"]) == (1, "kept")


def _through_ssh(connect_options):
    options = deploy.ssh.options(
        SETUP,
        gpus=2,
        hosts=["127.0.0.1"] * 2,
        connect_options=connect_options,
        worker_options={"env": {"OWN": 'kept "$HOME"'}, "host": "127.0.0.1"},
        scheduler_options={"host": "127.0.0.1", "dashboard": False},
    )
    with SSHCluster(**options) as cluster, Client(cluster) as client:
        return gather(client, 2)


def test_ssh_starts_a_worker_for_each_gpu(sshd, simulator):
    for worker in check(sshd.run(_through_ssh), simulator.uuids[:2]):
        assert "SSH_CONNECTION" in worker["env"]
        assert worker["env"]["OWN"] == 'kept "$HOME"'
        assert (worker["threads"], worker["memory"]) == (1, MEMORY_LIMIT // 2)


def rank(worker_class, gpus):
    from dask_mpi import initialize

    options = deploy.mpi.options(
        SETUP | DeviceAssignment(gpus_per_worker=gpus),
        interface="lo",
        dashboard=False,
        worker_class=worker_class,
        worker_options={"resources": {"OWN": 1}},
    )
    initialize(**options)
    with Client() as client:
        Path("found").write_bytes(pickle.dumps(gather(client, 2)))


def _through_mpirun(worker_class, gpus):
    subprocess.run(
        [
            *("mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"),
            *("--mca", "pml", "ob1", "--mca", "btl", "self,vader", "-n", "4"),
            # Open MPI passes over loopback unless it is named.
            *("--mca", "oob_tcp_if_include", "lo"),
            *(
                sys.executable,
                "-c",
                f"import {__name__} as t; t.rank({worker_class!r}, {gpus})",
            ),
        ],
        check=True,
    )
    return pickle.loads(Path("found").read_bytes())


@pytest.mark.parametrize(
    ("worker_class", "gpus"),
    [("distributed.Worker", 1), ("distributed.Nanny", 1), ("distributed.Worker", 2)],
)
def test_mpi_ranks_take_their_gpus(host, simulator, worker_class, gpus):
    need("mpirun", install="apt install openmpi-bin")
    need_package("dask_mpi", "dask-mpi")
    need_package("mpi4py", "mpi4py")
    found = host.run(_through_mpirun, worker_class, gpus)
    for worker in check(found, simulator.uuids[: 2 * gpus : gpus]):
        assert worker["name"] in (2, 3)
        assert len(worker["uuids"]) == worker["resources"]["GPU"] == gpus
        assert (worker["resources"]["OWN"], worker["memory"]) == (1, MEMORY_LIMIT // 4)


def _spec_cluster():
    worker = {"options": {"host": "127.0.0.1", "env": {"OWN": AWKWARD}}}
    options = deploy.spec.options(SETUP, gpus=1, worker=worker)
    with SpecCluster(**options) as cluster, Client(cluster) as client:
        cluster.scale(2)
        return gather(client, 2), len(deploy.spec.options(SETUP)["workers"])


def test_a_spec_cluster_scales_onto_a_free_gpu(host, simulator):
    found, by_default = host.run(_spec_cluster)
    for worker in check(found, simulator.uuids[:2]):
        assert worker["env"]["OWN"] == AWKWARD
    assert by_default == len(simulator.uuids)
