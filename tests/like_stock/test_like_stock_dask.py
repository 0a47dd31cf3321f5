"""Work without device data gives the same values and errors as on stock Dask.

Every value is moved in every way on two clusters, one with the default preload and
one without. Only the cases on which stock Dask hangs are left out, and Dask's own
protocol picks them: a message that cannot be written at all (see `messages`), and one
that a worker, or the caller of an actor, cannot read (see `readable`).
"""

import functools
from contextlib import ExitStack, suppress

import dask
import pytest
from distributed import Client
from distributed.protocol import dumps, loads, to_serialize

from dask_gpusetup.testing import Simulator
from tests.harness import PRELOAD, Cluster
from tests.like_stock import values
from tests.like_stock.describe import describe, describe_error
from tests.like_stock.values import VALUES, make

TIMEOUT = 90
#: Each worker's address and GPUs. Dask compresses only between different addresses.
WORKERS = {
    "gpu": ("127.0.0.2", "0,1"),
    "peer": ("127.0.0.1", "0,1"),
    "cpu": ("127.0.0.1", ""),
}


@pytest.fixture(scope="module")
def clusters(tmp_path_factory):
    """A stock cluster, and one with the preload."""
    with ExitStack() as stack:
        simulator = stack.enter_context(Simulator(2))
        started = []
        for flags in [(), PRELOAD]:
            directory = tmp_path_factory.mktemp("cluster")
            module = directory / f"{values.WORKERS_ONLY}.py"
            module.write_text(values.WORKERS_ONLY_SOURCE)
            env = simulator.env | {
                "DASK_GPUSETUP__CLAIMS_DIRECTORY": str(directory / "claims"),
                "DASK_TEMPORARY_DIRECTORY": str(directory),
                "DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "False",
                "DASK_DISTRIBUTED__COMM__COMPRESSION": "zlib",
                "DASK_DISTRIBUTED__WORKER__MEMORY__SPILL_COMPRESSION": "zlib",
            }
            started.append(cluster := stack.enter_context(Cluster(directory)))
            for name, (host, gpus) in WORKERS.items():
                options = ("--name", name, "--host", host, "--memory-limit", "4GiB")
                visible = {"CUDA_VISIBLE_DEVICES": gpus}
                cluster.worker(*options, *flags, env=env | visible)
        for cluster, with_gpu in zip(started, [set(), {"gpu", "peer"}], strict=True):
            cluster.wait_for(len(WORKERS))
            workers = cluster.scheduler.workers.values()
            assert {w.name for w in workers if "GPU" in w.resources} == with_gpu
            cluster.client.run(lambda: values.workers_only().__name__)  # or it raises
            cluster.client.amm.stop()  # it would drop what `replicate` has copied
        yield started


def on(worker, client, function, arguments):
    return client.map(function, list(arguments), workers=[worker], pure=False)


def in_time(client, method, *args, timeout=TIMEOUT):
    return client.sync(lambda: method(*args), callback_timeout=timeout)


def succeeded(futures):
    return [future for future in futures if future.exception(TIMEOUT) is None]


def results(*columns):
    return [[future.result for future in column] for column in columns]


def messages(with_errors=False, serializers=None):
    """By name, the frames of each value or error for which Dask can write a message."""
    found = {}
    for name in VALUES:
        try:
            value = make(name)
        except Exception as error:
            value = error if with_errors else None
        with suppress(RecursionError):
            frames = dumps({"data": to_serialize(value)}, serializers)
            found[name] = list(map(bytearray, frames))
    assert len(found) > 0.9 * len(VALUES), list(found)
    return found


def readable(found):
    names = []
    for name, frames in found.items():
        with suppress(Exception):
            loads(frames)
            names.append(name)
    assert len(names) > 0.8 * len(VALUES), names
    return names


# Each way moves all the named values, and returns lists with an entry for each of them:
# a function that takes a timeout, and returns or raises something to compare.


def result(client, names, worker="gpu"):
    return results(on(worker, client, make, names))


def result_from_a_cpu_worker(client, names):
    return result(client, names, "cpu")


def gather(client, names):
    """Each value in one message with another."""
    (other,) = on("gpu", client, make, ["array"])

    def read(future, timeout):
        return in_time(client, client.gather, [future, other], timeout=timeout)

    return [[functools.partial(read, f) for f in on("gpu", client, make, names)]]


def spill(keys, dask_worker):
    """Have Dask write these to disk, and return those that it could."""
    data = dask_worker.data
    while data.fast and data.evict() != -1:
        pass
    # Dask stops at a value that it cannot write, so let each be the next to go.
    for key in keys:
        if key not in data.slow:
            for other in set(data) - set(data.slow) - {key}:
                data[other]
            while key not in data.slow and data.evict() != -1:
                pass
    return [key for key in keys if key in data.slow]


def through_disk(client, names):
    made = on("gpu", client, make, names)
    keys = [future.key for future in succeeded(made)]
    (holder,) = client.who_has(made[:1])[made[0].key]
    spilled = client.run(spill, keys, workers=[holder])[holder]
    assert len(spilled) > len(names) / 2
    return [*results(made), [lambda _, key=f.key: key in spilled for f in made]]


def scatter(client, names):
    def there_and_back(name, timeout):
        key = f"scattered {name}"
        future = in_time(client, client.scatter, {key: make(name)}, ["gpu"])[key]
        (seen,) = on("gpu", client, describe, [future])
        return seen.result(timeout), future.result(timeout)

    return [[functools.partial(there_and_back, name) for name in names]]


def worker_to_worker(client, names):
    return results(on("peer", client, describe, on("gpu", client, make, names)))


def through_a_cpu_worker(client, names):
    made = on("gpu", client, make, names)
    passed_on = on("cpu", client, lambda value: value, made)
    return results(
        on("cpu", client, describe, made), on("peer", client, describe, passed_on)
    )


def replicate(client, names):
    made = on("gpu", client, make, names)
    in_time(client, client.replicate, succeeded(made))
    holders = client.who_has(succeeded(made)).values()
    assert set(map(len, holders)) == {len(WORKERS)}
    return results(*(on(worker, client, describe, made) for worker in ("peer", "cpu")))


def from_an_actor(client, names):
    future = client.submit(values.Keeper, actor=True, workers=["gpu"], pure=False)
    actor = future.result(TIMEOUT)

    def call(name, timeout, _keeps_the_actor=future):
        return actor.make(name).result(timeout)

    return [[functools.partial(call, name) for name in names]]


def outcomes(way, client, names):
    for column in way(client, names):
        for name, read in zip(names, column, strict=True):
            try:
                yield name, describe(read(TIMEOUT))
            except TimeoutError:
                pytest.fail(f"reading {name!r} hangs")
            except Exception as error:
                yield name, describe_error(error)


def compare(clients, way, names):
    stock = list(outcomes(way, clients[0], list(names)))
    ours = list(outcomes(way, clients[1], list(names)))
    assert any(not text.startswith("raised") for _, text in stock), stock[0]
    differences = []
    for (name, expected), (_, found) in zip(stock, ours, strict=True):
        if found != expected:
            pairs = enumerate(zip(expected, found, strict=False))
            start = max(0, next((i for i, (a, b) in pairs if a != b), 0) - 60)
            expected, found = (text[start:][:200] for text in (expected, found))
            differences.append(f"{name}\n  stock: {expected!r}\n  ours:  {found!r}")
    assert not differences, "\n".join(differences)


@pytest.fixture(scope="module")
def clients(clusters):
    return [cluster.client for cluster in clusters]


@pytest.fixture(scope="module")
def for_workers(clients):
    return clients[0].submit(lambda: readable(messages())).result()


@pytest.mark.parametrize("way", [gather, result_from_a_cpu_worker])
def test_to_a_client(clients, way):
    compare(clients, way, VALUES)


@pytest.mark.parametrize(
    "way", [scatter, worker_to_worker, through_a_cpu_worker, replicate, through_disk]
)
def test_to_a_worker(clients, for_workers, way):
    compare(clients, way, for_workers)


def test_from_an_actor(clients):
    compare(
        clients, from_an_actor, readable(clients[0].submit(messages, True).result())
    )


@pytest.mark.parametrize(
    ("options", "compression"),
    [
        ({"direct_to_workers": True}, "zlib"),
        ({"deserializers": ["dask", "msgpack"]}, False),
        ({"deserializers": ["pickle"], "direct_to_workers": True}, False),
        ({"serializers": ["dask", "msgpack"], "direct_to_workers": True}, False),
    ],
    ids=str,
)
def test_a_clients_options(clusters, options, compression):
    allowed = options.get("deserializers", options.get("serializers"))
    names = clusters[0].client.submit(lambda: list(messages(False, allowed))).result()
    with ExitStack() as stack:
        stack.enter_context(
            dask.config.set({"distributed.comm.compression": compression})
        )
        clients = [
            stack.enter_context(Client(c.address, set_as_default=False, **options))
            for c in clusters
        ]
        compare(clients, result, names)
