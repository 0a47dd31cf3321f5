"""What the client and the workers of `test_ways` do with device data of each kind."""

import threading
import types
import zlib

import numpy as np
from distributed import Client, get_client, wait, worker_client

from tests.harness import LOOPBACK, MiB

#: In the process of the client that has a GPU.
here = types.SimpleNamespace()


def start():
    from dask_gpusetup import local_cluster

    here.cluster = local_cluster(
        n_workers=0, scheduler_kwargs={"dashboard": False}, **LOOPBACK
    )
    here.client = Client(here.cluster)
    here.client.amm.stop()  # which would drop the replicas of a broadcast
    return here.cluster.scheduler_address


def is_mixed():
    scheduler = here.cluster.scheduler
    return "gpusetup-resources-following" in scheduler.plugins


def host(seed, nbytes=MiB):
    return np.arange(nbytes // 4, dtype="i4") + seed


def make(kind, seed, nbytes=MiB):
    data = host(seed, nbytes)
    if kind == "numba":
        from numba import cuda

        return cuda.to_device(data)
    if kind in ("cupy", "object", "list"):
        import cupy

        array = cupy.asarray(data)
        holders = {"object": types.SimpleNamespace(array=array), "list": [array, "x"]}
        return holders.get(kind, array)
    import torch

    tensor = torch.from_numpy(data).cuda()
    if kind == "tensor":
        return tensor
    model = torch.nn.Module()
    model.array = model.tied = torch.nn.Parameter(tensor, requires_grad=False)
    return model


def describe(value):
    """The package of the array in a value, whether it is on a GPU, and its checksum."""
    if hasattr(value, "tied"):
        assert value.tied is value.array
    array = value[0] if type(value) is list else getattr(value, "array", value)
    package = type(array).__module__.partition(".")[0]
    if package == "torch":
        return package, array.is_cuda, zlib.crc32(array.cpu().numpy())
    if package == "numpy":
        return package, False, zlib.crc32(array)
    data = array.get() if package == "cupy" else array.copy_to_host()
    return package, True, zlib.crc32(data)


def described(kind, seed, on_gpu, nbytes=MiB):
    """What `describe` must give for a value of `make`."""
    package = "numba" if kind == "numba" else "cupy"
    package = package if on_gpu else "numpy"
    package = "torch" if kind in ("tensor", "model") else package
    return package, on_gpu, zlib.crc32(host(seed, nbytes))


def address(name):
    return here.cluster.scheduler.aliases[name]


def holders(futures):
    workers = here.cluster.scheduler.workers
    who_has = here.client.who_has(futures).values()
    return {workers[holder].name for each in who_has for holder in each}


def read_all(futures, **options):
    client = get_client()
    return client.gather(client.map(describe, futures, pure=False, **options))


def scatter(kind, count, options):
    """Return who holds the values, and what tasks that may run anywhere see."""
    if "workers" in options:
        options["workers"] = address(options["workers"])
    values = [make(kind, seed) for seed in range(count)]
    here.futures = here.client.scatter(values, hash=False, **options)
    return holders(here.futures), read_all(here.futures)


def read_scattered_on(name):
    return read_all(here.futures, workers=name)


def scatter_beside_host_values():
    data = {"a": make("cupy", 0), ("b", 1): host(1), "c": {"text": "cupy"}}
    futures = here.client.scatter(data, workers=address("cpu"))
    both = [futures["a"], futures["b", 1]]
    return read_all(both), futures["c"].result(), here.client.get_metadata("c", None)


def scatter_what_cannot_be_rebuilt():
    from tests.transfer.values import Lost

    value = types.SimpleNamespace(array=make("cupy", 0), lost=Lost())
    here.client.scatter({"lost": value}, direct=True)


def scatter_from_another_client(kind):
    options = {"serializers": ["pickle"], "deserializers": ["dask", "pickle"]}
    with Client(here.cluster, set_as_default=False, **options) as client:
        return client.submit(describe, client.scatter(make(kind, 0))).result(60)


def scatter_in_task(kind, count):
    """Also return the names of the threads on which a value was pickled."""
    threads = set()

    class Witness:
        def __reduce__(self):
            threads.add(threading.current_thread().name)
            return int, ()

    with worker_client() as client:
        futures = [client.scatter(make(kind, seed)) for seed in range(count)]
        client.scatter(types.SimpleNamespace(array=make(kind, 0), other=Witness()))
        marks = [client.get_metadata(future.key) for future in futures]
        return read_all(futures), all(marks), threads


def fill_gpu():
    futures = here.client.map(make, ["numba"] * 24, range(24), workers="gpu")
    wait(futures)
    here.futures = futures


class Keeper:
    value = None  # Dask looks for an attribute on the class

    def keep(self, first, *, second):
        self.value = second
        return describe(first), describe(second)

    def make(self, kind, seed):
        self.value = make(kind, seed)
        return self.value

    def call(self, other, kind):
        value = make(kind, 0)
        return other.keep(value, second=value).result()


def keeper_on(client, name):
    return client.submit(Keeper, actor=True, workers=[name], pure=False).result()


def pass_to_actor(name, kind, nbytes):
    actor = keeper_on(here.client, name)
    return actor.keep(make(kind, 1, nbytes), second=make(kind, 2, nbytes)).result(60)


def results_of_calls(kind, client=None):
    client = client or here.client
    actor = keeper_on(client, "gpu")
    values = [actor.make(kind, 1).result(60), actor.value]
    values += client.run(make, kind, 1, workers=[actor._address]).values()
    return list(map(describe, values))


def describe_both(first, *, second, dask_worker):
    return dask_worker.name, (describe(first), describe(second))


def pass_to_run(kind, nbytes):
    first, second = make(kind, 1, nbytes), make(kind, 2, nbytes)
    return dict(here.client.run(describe_both, first, second=second).values())
