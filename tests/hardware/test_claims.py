import ctypes
import math
import multiprocessing
import os
import shutil
import signal
import stat
from contextlib import ExitStack, closing

import pytest

from dask_gpusetup import Device, SetupError
from dask_gpusetup.hardware import claims
from dask_gpusetup.hardware.claim_files import TENTATIVE, WHOLE
from dask_gpusetup.hardware.claims import claimed_shares
from dask_gpusetup.hardware.cuda.occupancy import Occupancy
from dask_gpusetup.hardware.lock_file import LockFile
from dask_gpusetup.hardware.topology import Topology
from dask_gpusetup.model.choice import Ties, choose
from dask_gpusetup.model.slot_request import SlotRequest
from tests.harness import missing

GPUS = [Device(i, f"GPU-{i}", "NVIDIA H100", 2**30) for i in range(4)]


def claim(devices, slots, directory, previous=()):
    """One slot on an idle host, or None."""
    idle = dict.fromkeys(devices, Occupancy())

    def best(loads):
        return choose(SlotRequest(), loads, idle, Topology(devices), Ties(previous))

    return next(iter(claims.claim(devices, slots, directory, best)), None)


def claim_set(devices, pick, directory):
    def best(loads):
        return pick([device for device in loads if not loads[device].claimed]) or ()

    return claims.claim(devices, 1, directory, best)


@pytest.fixture
def directory(tmp_path):
    return tmp_path / "claims"


@pytest.fixture
def take(directory):
    with ExitStack() as held:

        def take(devices=GPUS, slots=1):
            taken = claim(devices, slots, directory)
            held.callback(taken.release)
            return taken

        yield take


def test_the_least_claimed_gpu_comes_first(take):
    claims = [take(slots=2) for _ in range(10)]
    assert [c.device.index for c in claims] == [0, 1, 2, 3, 0, 1, 2, 3, 0, 1]
    assert [c.overcommits for c in claims] == [False] * 8 + [True] * 2


def test_a_released_slot_is_taken_next(take):
    claims = [take() for _ in GPUS]
    claims[2].release()
    again = take()
    assert (again.device, again.overcommits) == (GPUS[2], False)


def test_launches_that_divide_a_gpu_differently_cannot_overcommit(take, directory):
    one = GPUS[:1]
    assert not take(one, slots=2).overcommits
    assert not take(one, slots=4).overcommits
    assert sorted(claimed_shares(GPUS[0], directory)) == [0.25, 0.5]
    assert take(one, slots=3).overcommits
    assert take(one, slots=1).overcommits


def test_a_claim_is_divided_in_place(take, directory):
    one = GPUS[:1]
    first, second = take(one), take(one)
    first.divide(2)
    second.divide(2)
    assert (second.index, second.overcommits) == (1, False)
    assert claimed_shares(GPUS[0], directory) == [0.5, 0.5]
    second.divide(1)
    assert second.overcommits
    assert sorted(claimed_shares(GPUS[0], directory)) == [0.5, 1]


def test_every_user_can_use_what_is_created(tmp_path):
    directory = tmp_path / "site" / "claims"
    before = os.umask(0o077)
    try:
        claim(GPUS[:1], 1, directory).release()
    finally:
        os.umask(before)
    created = directory.parent, *directory.parent.rglob("*")
    assert [stat.S_IMODE(p.stat().st_mode) for p in created] == [0o755, 0o1777, 0o666]


def test_only_the_default_directory_is_opened_up(take, directory, monkeypatch):
    directory.mkdir(0o700)
    take()
    assert stat.S_IMODE(directory.stat().st_mode) == 0o700
    monkeypatch.setattr(claims, "_DEFAULT_DIRECTORY", str(directory))
    take()
    assert stat.S_IMODE(directory.stat().st_mode) == 0o1777


def test_a_preferred_gpu_is_taken_while_it_has_a_free_slot(directory):
    held = [claim(GPUS, 2, directory, previous=GPUS[2:3]) for _ in range(3)]
    assert [each.device.index for each in held] == [2, 2, 0]
    for each in held:
        each.release()


def test_a_claim_on_a_deleted_file_counts_and_is_renewed(take, directory):
    first = take()
    shutil.rmtree(directory)
    assert claimed_shares(GPUS[0], directory) == [1]
    assert take().device == GPUS[1]
    first.refresh()
    with closing(LockFile(directory, "GPU-0.lock")) as file:
        assert len(file.locked_by_others()) == 1
    assert (claimed_shares(GPUS[0], directory), first.overcommits) == ([1], False)


def _claim_in_a_private_tmp(tmp, start, answers):
    libc = ctypes.CDLL(None)
    new_mounts, all_private = 0x20000, 0x4000 | 0x40000
    if (
        libc.unshare(new_mounts)
        or libc.mount(None, b"/", None, all_private, None)
        or libc.mount(b"tmpfs", bytes(tmp), b"tmpfs", 0, None)
    ):
        answers.put(None)
        return
    start.wait()
    held = claim(GPUS, 2, tmp / "claims")
    answers.put((held.device.index, held.index, held.overcommits))
    signal.pause()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_racing_jobs_with_a_private_tmp_each_share_evenly(tmp_path):
    fork = multiprocessing.get_context("fork")
    arguments = tmp_path, fork.Barrier(8), (answers := fork.Queue())
    jobs = [
        fork.Process(target=_claim_in_a_private_tmp, args=arguments) for _ in range(8)
    ]
    try:
        for job in jobs:
            job.start()
        got = [answers.get(timeout=90) for _ in jobs]
    finally:
        for job in jobs:
            job.kill()
            job.join()
    if None in got:
        missing("only root can give a process a directory of its own")
    assert not list(tmp_path.iterdir())
    assert sorted(got) == [(gpu, slot, False) for gpu in range(4) for slot in (0, 1)]


def test_junk_beside_the_lock_files_is_left_alone(take, directory):
    directory.mkdir()
    for name in ("notes.txt", "GPU-0.lock"):
        (directory / name).write_text("someone's")
    assert [take().device for _ in GPUS] == GPUS
    assert (directory / "notes.txt").read_text() == "someone's"
    assert (directory / "GPU-0.lock").read_text() == "someone's"


@pytest.mark.parametrize(
    "make",
    [lambda p: p.symlink_to(p.parent.parent / "target"), os.mkfifo, os.mkdir],
    ids=["link", "pipe", "directory"],
)
def test_a_lock_file_that_is_no_file_is_refused(take, directory, make):
    directory.mkdir()
    make(directory / "GPU-0.lock")
    with pytest.raises(SetupError, match=r"GPU-0\.lock.*gpusetup\.claims-directory"):
        take()
    assert not (directory.parent / "target").exists()


def test_a_directory_that_is_a_link_is_refused(take, directory, tmp_path):
    (tmp_path / "target").mkdir()
    directory.symlink_to(tmp_path / "target")
    with pytest.raises(SetupError, match="not a link"):
        take()
    assert not list((tmp_path / "target").iterdir())


def first_two(free):
    return free[:2] if len(free) >= 2 else None


def test_a_set_and_the_slots_of_any_release_bar_each_other(take, directory):
    take(GPUS[:1], slots=1024)
    own = claim_set(GPUS, first_two, directory)
    assert [held.device for held in own] == GPUS[1:3]
    assert claim_set(GPUS, first_two, directory) == []
    assert claim(GPUS[1:3], 1, directory) is None
    assert [claimed_shares(gpu, directory) for gpu in GPUS[1:]] == [[1], [1], []]
    with closing(LockFile(directory, "GPU-1.lock")) as file:
        for slots in (1, 2, 1024):
            width = 720720 * 1024 // slots
            assert not file.try_lock(range((slots - 1) * width, slots * width))
    for held in own:
        held.release()


@pytest.mark.parametrize("layer", [0, 1], ids=["slot", "sharer"])
def test_a_set_that_loses_a_gpu_gives_back_the_others(directory, layer):
    def pick(free):
        # A rival comes between the look and the locks.
        assert rival.try_lock(range(layer * WHOLE, (layer + 1) * WHOLE))
        return first_two(free)

    with closing(LockFile(directory, "GPU-1.lock")) as rival:
        assert claim_set(GPUS[:2], pick, directory) == []
        assert claimed_shares(GPUS[0], directory) == []


def test_an_unfinished_set_is_waited_for_but_not_for_ever(take, directory, monkeypatch):
    with closing(LockFile(directory, "GPU-0.lock")) as rival:
        rival.try_lock(TENTATIVE)
        with monkeypatch.context() as stopped:
            stopped.setattr(claims, "_PATIENCE_SECONDS", 0)
            assert claim(GPUS[:1], 1, directory) is None
        monkeypatch.setattr(claims, "_PATIENCE_SECONDS", math.inf)
        monkeypatch.setattr(claims.time, "sleep", lambda seconds: rival.close())
        assert not take(GPUS[:1]).overcommits
