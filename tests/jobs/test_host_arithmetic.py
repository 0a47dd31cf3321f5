"""The jobs prove nothing unless the stand-in for kernels treats memory as they do."""

import gc

import numpy as np
import pytest


def changes(xp):
    x = xp.asarray(np.arange(24.0).reshape(4, 6))
    same, column, backwards = x, x.T[1], np.flip(x, 0)[::2]
    flat, copies = x.reshape(-1), [x.copy(), x.T.reshape(-1), x[[0, 2]], x + 0]
    x += 1
    column *= 10
    backwards -= x[:2]
    flat[3:5] = -1
    np.add(x[0], 100, out=x[0])
    x[2].fill(7)
    assert x is same
    return [x, column, backwards, flat, x.sum(axis=0), *copies]


def compare_with_numpy():
    import cupy

    from tests.jobs import host_arithmetic

    host_arithmetic.install()
    gc.disable()  # a cycle would keep an array for a while too
    pool, found = cupy.get_default_memory_pool(), changes(cupy)
    assert [a.get().tolist() for a in found] == [a.tolist() for a in changes(np)]
    assert pool.used_bytes() == 6 * 512
    del found
    assert pool.used_bytes() == 0


@pytest.mark.cupy
def test_views_stay_views_and_no_array_is_kept(simulator):
    simulator.run(compare_with_numpy)


def upload_compute_and_download():
    import cupy

    from tests.jobs import host_arithmetic

    host_arithmetic.install()
    x = cupy.asarray(np.ones((10, 10)))
    x += cupy.arange(10)
    assert cupy.asarray(x) is x
    assert cupy.array(x).data.ptr != x.data.ptr
    assert (x @ x)[:, 1].get().tolist() == [110] * 10
    return host_arithmetic.extra_bytes


@pytest.mark.cupy
def test_its_own_copies_are_told_from_those_that_a_gpu_would_make(simulator):
    extra = simulator.run(upload_compute_and_download)
    copies = simulator.copies()
    assert copies.bytes_to_device - extra["to_device"] == 800
    assert copies.bytes_to_host - extra["to_host"] == 80
