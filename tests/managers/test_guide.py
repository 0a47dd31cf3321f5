"""The manager in the authors' guide, exactly as it is printed there."""

import re

import pytest
from distributed import Client

import dask_gpusetup
from tests.conftest import ROOT
from tests.managers.evidence import AWKWARD, SETUP, check, gather

GUIDE = (ROOT / "docs/guide/writing-a-cluster-manager.md").read_text()
MANAGER = re.search(r"```python\n(.*?)```", GUIDE, re.DOTALL)[1]


def test_it_is_built_from_public_names():
    [names] = re.findall(r"^from dask_gpusetup import (.*)", MANAGER, re.MULTILINE)
    assert set(names.split(", ")) <= set(dask_gpusetup.__all__)
    assert not re.search(r"\b_[a-z]|dask_gpusetup\.", MANAGER)


def _cluster():
    names = {}
    exec(MANAGER, names)
    own = {"host": "127.0.0.1", "env": {"OWN": AWKWARD}}
    with names["command_cluster"](SETUP, **own) as cluster, Client(cluster) as client:
        found = gather(client, 2)
        commands = list(cluster.workers.values())
    return found, [command.process.returncode for command in commands]


@pytest.mark.slow
def test_it_starts_and_ends_a_worker_on_each_gpu(host, simulator, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,3")
    found, statuses = host.run(_cluster)
    for worker in check(found, simulator.uuids[1::2]):
        assert worker["env"]["OWN"] == AWKWARD
    assert None not in statuses
