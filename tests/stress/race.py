"""Many processes that claim GPUs at the same moment. Runs on the simulator."""

import logging
import math
import multiprocessing
import os
import random
from collections import Counter, defaultdict
from fractions import Fraction

from dask_gpusetup import DeviceAssignment, SetupError, list_devices
from dask_gpusetup.hardware import claims
from dask_gpusetup.hardware.cuda import driver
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


SHAPES = [
    *(DeviceAssignment(gpus_per_worker=n) for n in (2, 2, 4, 4)),
    *(DeviceAssignment(workers_per_gpu=n, when_full="error") for n in (1, 2, 3)),
    DeviceAssignment(workers_per_gpu=2, when_full="wait"),
    DeviceAssignment(gpus_per_worker=2, when_full="wait"),
    DeviceAssignment(when_full="share"),
]


class _Claimant:
    """A process that claims at the signal. It shares no lock, so it may be killed."""

    def __init__(self, assignment, signal):
        self.assignment, self.uuids = assignment, []
        fork = multiprocessing.get_context("fork")
        self._answer, sending = fork.Pipe(duplex=False)
        self._process = fork.Process(target=self._run, args=(signal, sending))
        self._process.start()
        sending.close()

    def _run(self, signal, sending):
        logging.disable(logging.WARNING)
        lease = SlotLease()
        os.read(signal, 1)
        try:
            os.environ.update(self.assignment.plan(lease.acquire(self.assignment)).env)
        except SetupError:
            sending.send([])
        else:
            driver.call("cuInit", 0)
            sending.send(driver.started_on()[: self.assignment.gpus_per_worker])
        multiprocessing.Event().wait()

    def listen(self):
        assert self._answer.poll(90), f"{self.assignment} hangs"
        self.uuids = [f"GPU-{uuid}" for uuid in self._answer.recv()]

    def kill(self):
        self._process.kill()
        self._process.join()
        self._answer.close()


def race_shapes(seed, rounds, islands):
    """Each round, some holders die and new claimants race for what is left.

    In every other round the kills come during the race, and hit claimants too.
    """
    draw, living, granted = random.Random(seed), [], Counter()
    island_of = dict(zip((d.uuid for d in list_devices()), islands, strict=True))
    signal, go = os.pipe()
    claims._PATIENCE_SECONDS = math.inf  # A rival may be slow, but none is stopped.
    driver.api()  # Imported once, for all forks.

    def kill(claimants):
        for claimant in claimants:
            claimant.kill()
            living.remove(claimant)

    try:
        for number in range(rounds):
            is_calm = number % 2 == 0
            doomed = draw.sample(living, len(living) * draw.randint(2, 4) // 4)
            kill(doomed if is_calm else [])
            # The first round has sets alone, which are sure to get some GPUs.
            shapes = draw.choices(SHAPES if number else SHAPES[:4], k=8)
            racers = [_Claimant(shape, signal) for shape in shapes]
            living += racers
            os.write(go, bytes(len(racers)))
            kill([] if is_calm else doomed + racers[:2])
            racers = [racer for racer in racers if racer in living]
            for racer in racers:
                racer.listen()
            refused = [racer for racer in racers if not racer.uuids]
            kill(refused)
            # A claimant that was killed may have left its byte of the signal.
            os.write(go, b"0")
            os.read(signal, 64)
            granted.update(len(racer.uuids) for racer in racers)
            free = _check_holders(living, island_of)
            # One more is ready to share, but must get no GPU of a set.
            living.append(latecomer := _Claimant(DeviceAssignment(), signal))
            os.write(go, b"0")
            latecomer.listen()
            _check_holders([each for each in living if each.uuids], island_of)
            kill([latecomer])
            for racer in refused if is_calm else ():
                room = max(Counter(map(island_of.get, free)).values(), default=0)
                assert room < racer.assignment.gpus_per_worker, "refused with room"
    finally:
        kill(list(living))
    assert granted[2] + granted[4]
    return granted


def _check_holders(holders, island_of):
    """Return the UUIDs that nobody holds."""
    on_gpu = defaultdict(list)
    for holder in holders:
        assert len(set(holder.uuids)) == holder.assignment.gpus_per_worker
        assert len({island_of[uuid] for uuid in holder.uuids}) == 1
        for uuid in holder.uuids:
            on_gpu[uuid].append(holder.assignment)
    for shapes in on_gpu.values():
        assert len(shapes) == 1 or all(s.gpus_per_worker == 1 for s in shapes), shapes
        strict = [shape for shape in shapes if shape.when_full != "share"]
        assert sum(Fraction(1, s.workers_per_gpu) for s in strict) <= 1, shapes
    return island_of.keys() - on_gpu.keys()
