"""Scale a page's array job down, to four times what its one worker may allocate."""

import math

from dask_gpusetup import MemoryShare
from tests.harness import MiB


def scale_down(page, shape, itemsize):
    """Run the block that starts the cluster, and give the job this shape or more."""
    page.run_through("local_cluster()")
    if page.simulated:
        from tests.jobs import host_arithmetic

        host_arithmetic.install()
        page.client.run(host_arithmetic.install)
    # CuPy's kernels have working memory of their own.
    page.shape = shape if page.simulated else (32 * shape[0], *shape[1:])
    share = math.prod(page.shape) * itemsize // 4
    assert share >= 4 * MiB
    page.client.register_plugin(MemoryShare(share))
    page.dask.config.set({"array.chunk-size": share // 16})
    return share
