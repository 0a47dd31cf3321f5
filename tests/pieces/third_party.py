"""A piece as someone else would write it."""

from dataclasses import dataclass

from dask_gpusetup import Applied, Piece, Plan


@dataclass(frozen=True)
class KernelCache(Piece):
    directory: str = "kernels"

    def plan(self, slot):
        return Plan(env={"KERNEL_CACHE": f"{self.directory}/{slot.device.uuid}"})

    def apply(self, worker, slot):
        worker.kernels = {}
        return Applied(undo=lambda: delattr(worker, "kernels"))
