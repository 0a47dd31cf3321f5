import asyncio
import json
import multiprocessing
import os
import re
import socket
import sys
from contextlib import ExitStack
from importlib.metadata import version

import psutil
import pytest
from click.testing import CliRunner
from distributed.system import MEMORY_LIMIT

from dask_gpusetup import GPUSetup, GPUWorkers, ResourceTags
from dask_gpusetup.cli import gpusetup
from tests.harness import wait_until
from tests.launch.observe import facts, gpus, piece

DASK = (sys.executable, "-m", "dask")
QUIET = ("--no-dashboard", "--dashboard-address", "127.0.0.1:0")
WORKER = (*DASK, "gpusetup", "worker", *QUIET)
HOST = ("--host", "127.0.0.1")


def free_ports(count):
    """A run of free ports below those that the kernel hands out by itself."""
    for first in range(20000 + os.getpid() % 1000 * 10, 32000, count):
        with ExitStack() as sockets:
            try:
                for port in range(first, first + count):
                    sockets.enter_context(socket.socket()).bind(("127.0.0.1", port))
            except OSError:
                continue
            return list(range(first, first + count))
    raise AssertionError("no free ports")


def test_one_nanny_a_slot_until_it_is_told_to_stop(simulate_gpus, cluster, tmp_path):
    sim = simulate_gpus(3)
    ports = free_ports(4)
    (tmp_path / "scheduler.json").write_text(json.dumps({"address": cluster.address}))
    command = cluster.run(
        *(*WORKER, *HOST, "--workers-per-gpu=2", "--scheduler-file", "scheduler.json"),
        *("--name", "w", "--pid-file", "pid", "--resources", "A=1,B=2e3"),
        *("--worker-port", f"{ports[0]}:{ports[-1]}", "--nthreads", "2"),
        *("--multiprocessing-method", "forkserver", "--enable-nvlink"),
        *("--exclude-devices", "1", "--device-memory-limit", "1B"),
    )
    cluster.wait_for(4)
    assert "has no effect, since the protocol is tcp://" in command.output
    found = [facts(cluster.client)[f"w-{number}"] for number in range(4)]
    assert [f["gpu"] for f in found] == sim.uuids[::2] * 2
    spilling = cluster.client.run(piece, section="spill-policy").values()
    assert [each["status"]["limit"] for each in spilling] == [1] * 4
    assert [f["address"] for f in found] == [f"tcp://127.0.0.1:{p}" for p in ports]
    assert {(f["threads"], f["memory"]) for f in found} == {(2, MEMORY_LIMIT // 4)}
    assert {"A": 1, "B": 2000, "GPU": 1}.items() <= found[0]["resources"].items()
    assert (tmp_path / "pid").read_text() == str(command.process.pid)

    command.process.terminate()
    assert command.process.wait(120) == 0, command.output
    cluster.wait_for(0)
    assert not (tmp_path / "pid").exists()


def test_listen_address_and_a_preload_with_flags(simulate_gpus, cluster, tmp_path):
    simulate_gpus(1)
    (port,) = free_ports(1)
    (tmp_path / "mine.py").write_text(
        "import click\n"
        "@click.command()\n"
        "@click.option('--word')\n"
        "def dask_setup(worker, word): worker.word = word\n"
    )
    command = cluster.run(
        *(*WORKER, "--listen-address", f"tcp://127.0.0.1:{port}", "--name", "only"),
        *("--preload", "mine.py", "--word", "kept"),
        env={"DASK_SCHEDULER_ADDRESS": cluster.address},
    )
    assert cluster.wait_for(1) == [f"tcp://127.0.0.1:{port}"]
    said = cluster.client.run(lambda dask_worker: (dask_worker.name, dask_worker.word))
    assert list(said.values()) == [("only", "kept")]
    cluster.client.retire_workers(list(said))
    assert command.process.wait(120) == 0, command.output


def test_a_failed_worker_ends_the_command(simulate_gpus, cluster):
    simulate_gpus(2)
    command = cluster.run(*WORKER, *HOST, cluster.address, "--rmm-pool-size", "2GiB")
    assert "RMMPool(size=2147483648): asked for 2.00 GiB" in command.failure()
    assert not cluster.scheduler.workers


def test_the_class_under_dask_spec(simulate_gpus, cluster):
    sim = simulate_gpus(2)
    setup = GPUSetup.from_profile() | ResourceTags({"NODE": 1})
    options = {"name": "vm", "setup": setup.to_config(), "hide_peers": True}
    options |= {"host": "127.0.0.1", "start_method": "forkserver"}
    spec = {"cls": "dask_gpusetup.GPUWorkers", "opts": options}
    command = cluster.run(*DASK, "spec", cluster.address, "--spec", json.dumps(spec))
    cluster.wait_for(2)
    assert gpus(cluster.client) == {"vm-0": sim.uuids[0], "vm-1": sim.uuids[1]}
    second = facts(cluster.client)["vm-1"]
    assert (second["visible"], second["resources"]["NODE"]) == ("1", 1)
    command.process.terminate()
    wait_until(lambda: command.process.poll() is not None)
    cluster.wait_for(0)


def test_a_visible_list_in_env_is_kept(simulator, cluster):
    async def given():
        env = {"CUDA_VISIBLE_DEVICES": "3,1"}
        nannies = GPUWorkers(address, env=env, host="127.0.0.1").nannies
        return [nanny.env["CUDA_VISIBLE_DEVICES"] for nanny in nannies]

    address = cluster.address
    assert simulator.run(lambda: asyncio.run(given())) == ["3,1", "1,3"]


@pytest.mark.slow
def test_forked_workers_run_tasks(simulate_gpus, cluster):
    sim = simulate_gpus(2)
    flags = ("--name", "w", "--multiprocessing-method", "fork")
    cluster.run(*WORKER, *HOST, cluster.address, *flags)
    cluster.wait_for_plugins(2)
    assert gpus(cluster.client) == {"w-0": sim.uuids[0], "w-1": sim.uuids[1]}


def test_a_scheduler_that_never_answers(simulate_gpus, cluster):
    simulate_gpus(1)
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{silent.getsockname()[1]}"
        command = cluster.run(*WORKER, *HOST, address, "--death-timeout", "0.2")
        assert "raise --death-timeout" in command.failure()


def test_options_that_do_not_go_with_several_workers(simulate_gpus):
    def refusals():
        for options in (
            {"worker_port": "9000"},
            {"listen_address": "tcp://127.0.0.1:1"},
        ):
            with pytest.raises(ValueError, match=r"(too few for|cannot serve) 2 work"):
                GPUWorkers("tcp://127.0.0.1:1", **options)

    simulate_gpus(2).run(refusals)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--rmm-pol-size=0.5", "Did you mean .?--rmm-pool-size"),
        ("{} --nthread 2", "Did you mean .?--nthreads"),
        ("{} --preload colorsys --scheduler-fiel x", "Did you mean .?--scheduler-file"),
        ("{} --colour red", "No such option.*--colour[^?]*$"),
        ("{} --nworkers 2", "see --devices, --workers-per-gpu"),
        ("{} --enable-jit-unspill", "dask-cuda dropped .*--enable-cudf-spill"),
        ("--net-devices=auto {}", "dask-cuda dropped .*UCX_NET_DEVICES"),
        ("--nthreads 2", "No scheduler is given"),
        ("{} --resources GPU", "resources='GPU'"),
        ("{} --rmm-pool-size 1.5", "is ambiguous"),
        ("{} --host 127.0.0.1 --interface lo", "Keep one"),
        ("{} --contact-address tcp://127.0.0.1:2", "needs listen_address"),
        ("{} --listen-address nonsense", "is not an address"),
        ("{} --worker-port a:b", "not a range of ports"),
        ("{} --pid-file no/such/directory", "cannot be written"),
    ],
)
def test_bad_flags_get_one_line(flags, message, cluster):
    words = flags.format(cluster.address).split()
    result = CliRunner().invoke(gpusetup, ["worker", *words])
    assert result.exit_code != 0
    assert re.search(message, result.output.splitlines()[-1])


@pytest.mark.parametrize("words", [["--version"], ["worker", "--version"]])
def test_the_version(words):
    result = CliRunner().invoke(gpusetup, words)
    assert result.output == f"dask-gpusetup, version {version('dask-gpusetup')}\n"


def test_a_signal_while_a_worker_starts_ends_the_command(
    simulate_gpus, cluster, tmp_path
):
    simulate_gpus(1)
    (tmp_path / "slow.py").write_text(
        "import asyncio, os\n"
        "async def dask_setup(worker):\n"
        "    os.mkdir(f'pid-{os.getpid()}')\n"
        "    await asyncio.Event().wait()\n"
    )
    command = cluster.run(*WORKER, *HOST, cluster.address, "--preload", "slow.py")
    wait_until(lambda: list(tmp_path.glob("pid-*")), "the worker's preload")
    command.process.terminate()
    assert command.process.wait(120) == 0, command.output
    assert "Traceback" not in command.output
    [started] = tmp_path.glob("pid-*")
    assert not psutil.pid_exists(int(started.name.removeprefix("pid-")))


def test_a_start_can_be_cancelled_before_the_process_is_there(simulate_gpus, cluster):
    async def main():
        workers = GPUWorkers(address, host="127.0.0.1", dashboard=False)
        [nanny], starting = workers.nannies, asyncio.ensure_future(workers.start())
        while nanny.process is None:
            await asyncio.sleep(0)
        starting.cancel()
        await asyncio.wait([starting])
        await workers.close()
        return nanny.status.name, multiprocessing.active_children()

    address = cluster.address
    assert simulate_gpus(1).run(lambda: asyncio.run(main())) == ("closed", [])
