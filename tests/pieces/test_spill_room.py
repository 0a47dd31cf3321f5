"""The scheduler takes the room on a worker's GPUs from that worker's own limit."""

from types import SimpleNamespace

import pytest

from dask_gpusetup.diagnostics.usage import POOL, SPILL, device_limit
from dask_gpusetup.scheduling.plugin.room import _room

WITH_POOL = {
    POOL: {"figures": {"maximum": 70}, "status": {"allocated": 10, "reserved": 10}}
}


def spilling(limit):
    return {SPILL: {"status": {"stands-down": None, "limit": limit}}}


@pytest.mark.parametrize(
    ("pieces", "room"),
    [
        (spilling(40) | WITH_POOL, 30),
        (spilling(0), 0),
        (spilling(None) | WITH_POOL, 60),
        ({}, 90),
    ],
)
def test_the_room_is_below_the_limit_or_else_the_pool_or_the_slot(pieces, room):
    heartbeat = {"memory": {"device": 10}, "limit": device_limit(pieces)}
    worker = SimpleNamespace(
        metrics={"gpusetup": heartbeat},
        resources={"GPU-MEMORY": 100},
        nbytes=10,
        memory_limit=1000,
    )
    assert _room([worker])[1] == room
