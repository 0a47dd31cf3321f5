"""Many processes that claim GPUs at the same moment. Runs on the simulator."""

import logging
import multiprocessing
import os
import random
from collections import Counter

from dask_gpusetup import DeviceAssignment, SetupError, list_devices
from dask_gpusetup.runtime.slot_lease import SlotLease
from tests.on_worker import driver_uuid

CLAIMANTS = 64


def _claimant(assignment, start, answers):
    logging.disable(logging.WARNING)  # of sharing, from thousands of claimants
    lease = SlotLease()
    start.wait()
    try:
        os.environ.update(assignment.plan(lease.acquire(assignment)).env)
        answers.put(driver_uuid())
    except SetupError as error:
        answers.put(str(error))
    multiprocessing.Event().wait()


def race(seed, rounds):
    """Every round ends in SIGKILL, so the next also shows that no lock is left."""
    draw, fork = random.Random(seed), multiprocessing.get_context("fork")
    uuids = [device.uuid for device in list_devices()]
    for number in range(rounds):
        when_full, slots = ["error", "share"][number % 2], draw.choice([1, 2, 3, 8])
        assignment = DeviceAssignment(workers_per_gpu=slots, when_full=when_full)
        start, answers = fork.Barrier(CLAIMANTS), fork.Queue()
        claimants = [
            fork.Process(target=_claimant, args=(assignment, start, answers))
            for _ in range(CLAIMANTS)
        ]
        try:
            for claimant in claimants:
                claimant.start()
            got = Counter(answers.get(timeout=90) for _ in claimants)
        finally:
            for claimant in claimants:
                claimant.kill()
                claimant.join()
        each = slots if when_full == "error" else CLAIMANTS // len(uuids)
        assert [got.pop(uuid, 0) for uuid in uuids] == [each] * len(uuids), assignment
        assert all("every slot is claimed" in refusal for refusal in got), got
