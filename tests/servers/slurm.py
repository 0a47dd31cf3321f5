"""A one-node Slurm that hands out four GPUs or, knowing of none, the whole node."""

import os
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.servers import host

#: What a ``SLURMCluster`` needs on the test's host, besides ``cores`` and ``memory``.
CLUSTER_OPTIONS = {
    "interface": "lo",
    "scheduler_options": {"dashboard": False, "dashboard_address": "127.0.0.1:0"},
    "log_directory": "jobs",
    "job_extra_directives": ["--output=jobs/%j.log", "--error=jobs/%j.log"],
}
# Slurm wants a character device for each GPU, and never opens it.
_DEVICES = ("null", "zero", "full", "random")
_CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={run}/munge
StateSaveLocation={run}/state
SlurmdSpoolDir={run}/spool
SlurmctldPidFile={run}/slurmctld.pid
SlurmdPidFile={run}/slurmd.pid
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
MessageTimeout=60
KillWait=2
ReturnToService=2
"""
_WITH_GRES = """GresTypes=gpu
NodeName={host} NodeAddr=127.0.0.1 CPUs=32 RealMemory=64000 Gres=gpu:sim:4
PartitionName=cpu Nodes={host} Default=YES
PartitionName=gpu Nodes={host}
"""
_WHOLE_NODES = """NodeName={host} NodeAddr=127.0.0.1 CPUs=32 RealMemory=64000
PartitionName=whole Nodes={host} Default=YES OverSubscribe=EXCLUSIVE
"""


class Slurm:
    """Partitions ``cpu`` and ``gpu`` share the node. Its GPUs have the type ``sim``."""

    def jobs(self, columns="%i"):
        """A line for each job that is pending or running, in ``squeue``'s format."""
        return host.output("squeue", "-h", "-t", "PD,R", "-o", columns).splitlines()


@pytest.fixture
def slurm(simulator, tmp_path):
    """A `Host` whose ``run(function)`` calls ``function(Slurm)`` with Slurm up."""
    return _host(tmp_path, gres=True)


@pytest.fixture
def slurm_without_gres(simulator, tmp_path):
    """As `slurm`, but its one partition gives whole nodes, and names no GPU."""
    return _host(tmp_path, gres=False)


def _host(directory, gres):
    install = "apt install slurmctld slurmd slurm-client munge"
    host.need("slurmctld", "slurmd", "sbatch", "munged", install=install)
    host.need_package("dask_jobqueue", "dask-jobqueue")
    host.need_root("Slurm")
    return host.Host(directory, lambda _: _running(gres))


@contextmanager
def _running(gres):
    # A socket's path must be short, which pytest's directories are not.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
        run = Path(name)
        _configure(run, gres)
        munge = host.start(
            *("munged", "munged", "--foreground", "--force"),
            *(f"--{part}-file={run}/munge.{part}" for part in ("key", "pid", "seed")),
            f"--socket={run}/munge",
        )
        host.wait_for((run / "munge").exists, "munge", munge)
        controller = host.start("slurmctld", "slurmctld", "-D")
        host.wait_for(lambda: host.listens(6817), "slurmctld", controller)
        node = host.start("slurmd", "slurmd", "-D")
        host.wait_for(
            lambda: host.output("sinfo", "-h", "-o", "%t") == "idle", "the node", node
        )
        yield Slurm()


def _configure(run, gres):
    for name in ("state", "spool"):
        (run / name).mkdir()
    (run / "munge.key").write_bytes(os.urandom(128))
    (run / "munge.key").chmod(0o600)
    if gres:
        for index, device in enumerate(_DEVICES):
            (run / f"gpu{index}").symlink_to(f"/dev/{device}")
        (run / "gres.conf").write_text(f"Name=gpu Type=sim File={run}/gpu[0-3]\n")
    config = _CONFIG + (_WITH_GRES if gres else _WHOLE_NODES)
    (run / "slurm.conf").write_text(config.format(host=host.NAME, run=run))
    os.environ["SLURM_CONF"] = str(run / "slurm.conf")
