"""Which GPUs belong together, and what NVML says of their connections."""

import itertools
import json
import random

import pytest
from click.testing import CliRunner

from dask_gpusetup import Device, list_devices
from dask_gpusetup.cli import gpusetup
from dask_gpusetup.hardware.cuda import driver
from dask_gpusetup.hardware.cuda.links import read_topology
from dask_gpusetup.hardware.topology import Topology, best_groups
from dask_gpusetup.testing import SimulatedGPU

# The NVLinks of a DGX-1 with V100s: two full quads, joined at the corners.
CUBE_MESH = {
    **dict.fromkeys(
        [(0, 1), (0, 2), (1, 3), (2, 6), (3, 7), (4, 5), (4, 6), (5, 7)], 1
    ),
    **dict.fromkeys(
        [(0, 3), (0, 4), (1, 2), (1, 5), (2, 3), (4, 7), (5, 6), (6, 7)], 2
    ),
}


def host(count, nvlinks=(), nearness=(), names=None):
    gpus = [Device(i, f"GPU-{i}", (names or "A" * count)[i], 1) for i in range(count)]

    def by_uuid(pairs):
        return {frozenset(gpus[i].uuid for i in p): n for p, n in dict(pairs).items()}

    return Topology(gpus, by_uuid(nvlinks), by_uuid(nearness))


def joined(*islands):
    return {p: 1 for island in islands for p in itertools.combinations(island, 2)}


def sets(topology, size):
    return [[gpu.index for gpu in members] for members in topology.partition(size)]


def best(topology, size, free, **options):
    found = topology.best_set(size, [topology.devices[i] for i in free], **options)
    return found and [gpu.index for gpu in found]


def test_nvlink_counts_most_then_the_model_then_pcie():
    near = {(0, 3): 6, (1, 2): 6}
    assert sets(host(5), 2) == [[0, 1], [2, 3]]
    assert sets(host(4, (), near), 2) == [[0, 3], [1, 2]]
    assert sets(host(4, (), near, "ABAB"), 2) == [[0, 2], [1, 3]]
    mesh = joined(range(4)) | {(0, 1): 2, (2, 3): 2}
    assert sets(host(4, mesh, near, "ABAB"), 2) == [[0, 1], [2, 3]]


def test_the_whole_partition_counts_not_the_first_set():
    chain = {(0, 1): 2, (1, 2): 3, (2, 3): 2}
    assert sets(host(4, chain), 2) == [[0, 1], [2, 3]]
    assert sets(host(8, CUBE_MESH), 4) == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert [CUBE_MESH[tuple(pair)] for pair in sets(host(8, CUBE_MESH), 2)] == [2] * 4


def test_a_set_leaves_only_an_island_that_is_too_small_for_it():
    two = host(8, joined([0, 2, 4, 6], [1, 3, 5, 7]))
    assert sets(two, 3) == [[0, 2, 4], [1, 3, 5]]
    assert sets(two, 8) == [list(range(8))]
    assert best(two, 2, [0, 1]) is None
    bridged = host(8, joined([0, 7], [1, 6], [2, 5], [3, 4]))
    assert sets(bridged, 4) == [[0, 1, 6, 7], [2, 3, 4, 5]]
    assert sets(host(4, joined([1, 2])), 2) == [[0, 3], [1, 2]]


def test_a_small_set_leaves_whole_islands_whole_and_avoids_used_gpus():
    two = host(8, joined(range(4), range(4, 8)), {(0, 1): 5})
    assert best(two, 2, [0, 1, 2, 3, 5, 7]) == [5, 7]
    assert best(two, 2, range(8), rank=lambda d: (d.index in (0, 2), 0)) == [1, 3]
    assert best(two, 4, range(8), rank=lambda d: (0, d.index == 1)) == [4, 5, 6, 7]
    assert best(two, 4, range(4), rank=lambda d: (d.index == 0, 0)) == [0, 1, 2, 3]


@pytest.mark.parametrize("size", [2, 4, 8, 16])
def test_64_shuffled_gpus_are_grouped_by_their_pcie_tree(size):
    places = random.Random(size).sample(range(64), 64)
    scores = [[6 - (a ^ b).bit_length() for b in places] for a in places]
    groups = best_groups(scores, size)
    assert sorted(itertools.chain(*groups)) == list(range(64))
    assert all(len({places[i] // size for i in group}) == 1 for group in groups)


def test_the_order_of_the_visible_list_changes_no_set():
    plain = host(6)
    backwards = Topology(plain.devices[::-1])
    assert sets(backwards, 2) == [[1, 0], [3, 2], [5, 4]]


def read():
    gpus = list_devices()
    topology = read_topology(gpus)
    pairs = {(a.index, b.index): (a, b) for a, b in itertools.combinations(gpus, 2)}
    nvlinks, nearness = (
        {p: n for p, both in pairs.items() if (n := table.get(uuids(both)))}
        for table in (topology.nvlinks, topology.nearness)
    )
    assert driver.started_on() is None
    driver.call("cuInit", 0)
    peers = {pair for pair in pairs if driver.call("cuDeviceCanAccessPeer", *pair)}
    listed = json.loads(CliRunner().invoke(gpusetup, ["devices", "--json"]).output)
    return nvlinks, nearness, peers, [gpu["island"] for gpu in listed]


def uuids(devices):
    return frozenset(device.uuid for device in devices)


MIXED = [
    SimulatedGPU(island=7, pcie=(0, 0, 0, 0, 0)),
    SimulatedGPU(nvlink=True, pcie=(0, 0, 0, 0, 0)),
    SimulatedGPU(island=7, pcie=(0, 0, 0, 0, 1)),
    SimulatedGPU(nvlink=True, pcie=(0, 0, 0, 1)),
    SimulatedGPU(island=7, pcie=(0, 0, 1)),
    SimulatedGPU(pcie=(0, 1)),
    SimulatedGPU(island=1, nvlink=True),
]


def test_direct_links_switches_and_pcie_ancestors_are_read(simulate_gpus):
    nvlinks, nearness, peers, islands = simulate_gpus(MIXED).run(read)
    assert nvlinks == {(0, 2): 9, (0, 4): 9, (2, 4): 9, (1, 3): 18}
    assert peers == nvlinks.keys()
    assert [nearness[0, other] for other in range(1, 7)] == [6, 5, 4, 3, 2, 1]
    assert islands == [0, 1, 0, 1, 0, None, None]


@pytest.mark.parametrize(
    ("unsupported", "expected"),
    [
        (["NvLinkState", "TopologyCommonAncestor"], [0, 1, 0, 1, 0, None, None]),
        (
            ["NvLinkRemotePciInfo", "NvLinkRemoteDeviceType"],
            [0, 1, 0, 1, 0, None, None],
        ),
        # Then one switch cannot be told from another.
        (["P2PStatus"], [0, 1, 0, 1, 0, None, 1]),
        (["P2PStatus", "NvLinkState", "PciInfo"], [None] * 7),
    ],
)
def test_any_query_may_be_unsupported(simulate_gpus, unsupported, expected):
    names = [f"nvmlDeviceGet{name}" for name in unsupported]
    assert simulate_gpus(MIXED, unsupported=names).run(read)[-1] == expected


@pytest.mark.parametrize("bad", [{"island": -1}, {"pcie": 3}, {"pcie": [0] * 6}])
def test_bad_connections_are_refused(bad):
    with pytest.raises(ValueError, match=f"{next(iter(bad))}=.* must"):
        SimulatedGPU(**bad)
