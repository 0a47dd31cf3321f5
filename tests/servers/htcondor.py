"""A one-node HTCondor pool, which finds the simulated GPUs by its own discovery."""

import os
from contextlib import contextmanager

import pytest

from tests.servers import host

# HTCondor refuses root's jobs. Run by another user, it runs every job as that user.
_USER = "daemon"
_CONFIG = """
RELEASE_DIR = {usr}
LIBEXEC = {usr}/libexec/condor
LOCAL_DIR = {root}
LOCAL_CONFIG_FILE =
LOCAL_CONFIG_DIR =
CONDOR_HOST = 127.0.0.1
NETWORK_INTERFACE = 127.0.0.1
BIND_ALL_INTERFACES = false
ENABLE_IPV6 = false
USE_SHARED_PORT = false
DAEMON_LIST = MASTER COLLECTOR NEGOTIATOR SCHEDD STARTD
SEC_DEFAULT_AUTHENTICATION_METHODS = FS
ALLOW_READ = *
ALLOW_WRITE = *
ALLOW_DAEMON = *
ALLOW_NEGOTIATOR = *
ALLOW_ADMINISTRATOR = *
MAIL = /bin/true
use feature : GPUs
use feature : PartitionableSlot
NUM_CPUS = 32
MEMORY = 64000
DISK = 100000000
JOB_INHERITS_STARTER_ENVIRONMENT = true
RUNBENCHMARKS = false
NEGOTIATOR_INTERVAL = 1
NEGOTIATOR_MIN_INTERVAL = 1
NEGOTIATOR_CYCLE_DELAY = 1
SCHEDD_MIN_INTERVAL = 1
UPDATE_INTERVAL = 2
"""


class HTCondor:
    def jobs(self):
        """A line for each job that is idle or running."""
        query = ["condor_q", "-constraint", "JobStatus <= 2"]
        return host.output(*query, "-af", "ClusterId").splitlines()


@pytest.fixture
def htcondor(tmp_path):
    """A `Host` whose ``run(function)`` calls ``function(HTCondor)``.

    Make a simulator first. Jobs inherit its variables from the node.
    """
    usr = host.need_unpacked("htcondor")
    host.need_package("dask_jobqueue", "dask-jobqueue")
    return host.Host(tmp_path, lambda at: _running(at / "condor", usr), user=_USER)


@contextmanager
def _running(root, usr):
    for name in ("execute", "log", "spool"):
        (root / name).mkdir(parents=True)
    (root / "config").write_text(_CONFIG.format(root=root, usr=usr))
    os.environ["CONDOR_CONFIG"] = str(root / "config")
    os.environ["PATH"] = f"{usr}/bin{os.pathsep}{os.environ['PATH']}"
    master = host.start("condor", usr / "sbin/condor_master", "-f")
    host.wait_for(lambda: host.listens(9618), "the collector", master)
    for daemon in ("-schedd", "-startd"):
        query = ("condor_status", daemon, "-af", "Name")
        host.wait_for(lambda query=query: host.output(*query), daemon, master)
    yield HTCondor()
