"""``dask gpusetup simulate``"""

import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from types import FrameType

import click

from dask_gpusetup.testing import SimulatedGPU, Simulator, SimulatorUnavailableError
from dask_gpusetup.testing._cupy import build_cupy

_PASSED_ON = ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2")


@click.command(context_settings={"allow_interspersed_args": False})
@click.option(
    "--gpus",
    type=click.IntRange(0, 64),
    help="How many GPUs.  [default: 4, or one for each size in --memory]",
)
@click.option(
    "--memory",
    default="1GiB",
    show_default=True,
    metavar="SIZE[,SIZE...]",
    help="The memory of every GPU, or of each in turn.",
)
@click.option(
    "--islands",
    type=click.IntRange(1, 64),
    help="Join the GPUs by NVLink, in this many islands of neighbours.",
)
@click.option(
    "--build-cupy",
    "cupy",
    is_flag=True,
    help="First make the installed CuPy work on simulated GPUs: fetch its source with "
    "pip, and compile one module into your cache. Needed once; COMMAND is optional.",
)
@click.argument("command", nargs=-1, type=click.UNPROCESSED)
def simulate(
    gpus: int | None,
    memory: str,
    islands: int | None,
    cupy: bool,
    command: tuple[str, ...],
) -> None:
    """Run COMMAND on a machine with simulated GPUs.

    Memory and copies work, but no kernel runs. For example:

    dask gpusetup simulate --gpus 8 -- dask gpusetup devices
    """
    if not (command or cupy):
        raise click.UsageError("Missing argument 'COMMAND...'.")
    sizes = memory.split(",")
    if len(sizes) == 1:
        sizes *= 4 if gpus is None else gpus
    elif gpus not in (None, len(sizes)):
        raise click.UsageError(
            f"--memory {memory} has {len(sizes)} sizes, but --gpus is {gpus}. "
            "Give one size, or one for each GPU."
        )
    if islands and islands > len(sizes):
        raise click.UsageError(
            f"--islands {islands} is more than the {len(sizes)} GPUs. Raise --gpus."
        )
    try:
        if cupy:
            click.echo(f"CuPy is built for the simulator: {build_cupy()}", err=True)
        if not command:
            return
        simulator = Simulator(
            [
                SimulatedGPU(size, island=islands and index * islands // len(sizes))
                for index, size in enumerate(sizes)
            ]
        )
    except ValueError as error:
        raise click.UsageError(str(error)) from error
    except SimulatorUnavailableError as error:
        raise click.ClickException(str(error)) from error

    with simulator:
        click.echo(
            f"The GPUs are simulated ({len(sizes)} of {memory}): no kernel runs, and "
            "timings say nothing about real ones.",
            err=True,
        )
        status = _run(command, {**os.environ, **simulator.env})
    # Like a shell, report a death by signal N as status 128 + N.
    raise SystemExit(128 - status if status < 0 else status)


def _run(command: Sequence[str], env: Mapping[str, str]) -> int:
    child: subprocess.Popen[bytes] | None = None
    early: list[int] = []

    def pass_on(number: int, frame: FrameType | None) -> None:
        if child is None:
            early.append(number)
        elif not _terminal_sent(number):
            child.send_signal(number)

    numbers = [getattr(signal, name) for name in _PASSED_ON]
    # Leave ignored signals alone, as under nohup, so that the command ignores them too.
    previous = {
        number: signal.signal(number, pass_on)
        for number in numbers
        if signal.getsignal(number) != signal.SIG_IGN
    }
    try:
        try:
            child = subprocess.Popen(command, env=env, close_fds=False)
        except OSError as error:
            click.echo(f"Error: cannot run {command[0]!r}: {error.strerror}.", err=True)
            return 127 if isinstance(error, FileNotFoundError) else 126
        for number in early:
            child.send_signal(number)
        return child.wait()
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _terminal_sent(number: int) -> bool:
    """Tell whether a signal is from the keyboard, so that the command has it too."""
    if number not in (signal.SIGINT, signal.SIGQUIT):
        return False
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
