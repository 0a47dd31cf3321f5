import signal
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from dask_gpusetup.cli import gpusetup

LIST_MEMORY = """
import pynvml as nv
nv.nvmlInit()
for index in range(nv.nvmlDeviceGetCount()):
    print(nv.nvmlDeviceGetMemoryInfo(nv.nvmlDeviceGetHandleByIndex(index)).total)
"""


def simulate(*arguments):
    return CliRunner().invoke(gpusetup, ["simulate", *arguments])


@pytest.mark.parametrize(
    ("options", "sizes"),
    [
        (["--gpus", "8", "--"], [2**30] * 8),
        (["--memory", "1kB,2kB"], [1000, 2000]),
    ],
)
def test_the_command_sees_the_gpus(capfd, options, sizes):
    result = simulate(*options, sys.executable, "-c", LIST_MEMORY)
    assert result.exit_code == 0
    assert "The GPUs are simulated" in result.output
    assert capfd.readouterr().out.split() == list(map(str, sizes))


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["sh", "-c", "exit 3"], 3, "simulated"),
        (["sh", "-c", "kill -9 $$"], 137, "simulated"),
        (["no-such-command"], 127, "cannot run 'no-such-command'"),
        (["--memory", "lots", "true"], 2, "'lots' is not a size"),
        (["--gpus", "3", "--memory", "1GB,2GB", "true"], 2, "has 2 sizes"),
        ([], 2, "Missing argument"),
    ],
)
def test_exit_status(arguments, status, message):
    result = simulate(*arguments)
    assert result.exit_code == status
    assert message in result.output


def test_a_signal_is_passed_on_and_nothing_is_left():
    script = """
        trap "exit 42" TERM
        echo "$DASK_GPUSETUP__CLAIMS_DIRECTORY"
        while :; do read -t 0.05; done
    """
    command = [sys.executable, "-m", "dask", "gpusetup", "simulate"]
    command += ["bash", "-c", script]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(command, text=True, **pipes) as process:
        machine = Path(process.stdout.readline().strip()).parent
        assert (machine / "claims").is_dir()
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 42
        assert "The GPUs are simulated" in process.stderr.read()
    assert not machine.exists()
