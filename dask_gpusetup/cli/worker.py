"""``dask gpusetup worker``."""

from __future__ import annotations

import asyncio
import copy
import signal
from collections.abc import Iterator
from difflib import get_close_matches
from typing import Any

import click
from distributed.cli.dask_worker import main as stock_worker
from distributed.compatibility import asyncio_run
from distributed.config import get_loop_factory
from distributed.preloading import validate_preload_argv
from distributed.proctitle import enable_proctitle_on_current

from dask_gpusetup.cli.output import one_line_errors
from dask_gpusetup.launch.gpu_workers import GPUWorkers
from dask_gpusetup.settings.dropped import refuse_dropped
from dask_gpusetup.settings.flags import click_options

# Those of `dask worker`'s own parameters that mean something else here, or nothing.
_NOT_TAKEN = (
    "n_workers",
    "nanny",
    "nthreads",
    "memory_limit",
    "dashboard_prefix",
    "version",
)
# Dask's own help for these speaks of --nworkers.
_OWN_HELP = {
    "name": "The worker's name. Several are called NAME-0, NAME-1 and so on.",
    "worker_port": "A range like 9000:9007, with a port for each worker.",
    "nanny_port": "A range like 9100:9107, with a port for each nanny.",
    "resources": "Further resources of each worker, like 'A=1 B=2e9'.",
}
_ONE_A_SLOT = (
    "There is a worker for each GPU: see --devices, --workers-per-gpu and "
    "--gpus-per-worker."
)
_STOCK_ONLY = {
    "--nworkers": _ONE_A_SLOT,
    "--nprocs": _ONE_A_SLOT,
    "--nanny": "Every worker has a nanny.",
    "--no-nanny": "For no nanny, use `dask worker --preload dask_gpusetup`.",
}
_TLS = {
    "tls_ca_file": "tls_ca_file",
    "tls_cert": "tls_worker_cert",
    "tls_key": "tls_worker_key",
}


def _stock_parameters() -> Iterator[click.Parameter]:
    for stock in stock_worker.params:
        if stock.name not in _NOT_TAKEN:
            parameter = copy.copy(stock)
            if stock.name in _OWN_HELP and isinstance(parameter, click.Option):
                parameter.help = _OWN_HELP[stock.name]
            if stock.name == "preload_argv":
                parameter.callback = _preload_argv
            yield parameter


def _preload_argv(ctx: click.Context, param: click.Parameter, words: Any) -> Any:
    # With no address on the command line, click takes the first unknown flag for one.
    address = ctx.params.get("scheduler")
    if isinstance(address, str) and address.startswith("-"):
        ctx.params["scheduler"], words = None, (address, *words)
    try:
        return validate_preload_argv(ctx, param, words)
    except click.UsageError as error:
        # A preload's parser names the flag that it refuses. Dask's own may not.
        refused = (
            [error.option_name] if isinstance(error, click.NoSuchOption) else words
        )
        for word in refused:
            if word.startswith("--"):
                _explain_flag(ctx, word.partition("=")[0])
        raise


def _explain_flag(ctx: click.Context, flag: str) -> None:
    """Raise a better error than "no such option", if there is a hint for ``flag``."""
    with one_line_errors():
        refuse_dropped(flag)
    if flag in _STOCK_ONLY:
        raise click.NoSuchOption(flag, f"No such option: {flag}. {_STOCK_ONLY[flag]}")
    known = [n for p in ctx.command.params for n in (*p.opts, *p.secondary_opts)]
    if close := get_close_matches(flag, known, n=1, cutoff=0.75):
        raise click.NoSuchOption(flag, possibilities=close)


@click.command(
    context_settings={"ignore_unknown_options": True},
    params=[*click_options(), *_stock_parameters()],
)
@click.option("--nthreads", default=1, show_default=True, help="Threads per worker.")
@click.option(
    "--memory-limit",
    default="auto",
    show_default=True,
    help="Host memory per worker: a size, a fraction of the host's, 0 for no limit, "
    "or 'auto' for an equal share.",
)
@click.option("--dashboard-prefix", "http_prefix", help="Prefix of workers' pages.")
@click.option(
    "--multiprocessing-method",
    "start_method",
    type=click.Choice(["spawn", "forkserver", "fork"]),
    help="How workers' processes start. forkserver is faster than the usual spawn.",
)
@click.version_option(package_name="dask-gpusetup", prog_name="dask-gpusetup")
def worker(**options: Any) -> None:
    """Start one worker for each GPU of this host, and join them to SCHEDULER.

    With --gpus-per-worker, start one for each free set of GPUs.
    It takes every flag of `dask cuda worker`.
    """
    enable_proctitle_on_current()
    with one_line_errors():
        try:
            asyncio_run(_run(_keywords(options)), loop_factory=get_loop_factory())
        except TimeoutError:
            raise SystemExit(
                "The workers did not join the scheduler in time. Check its address, "
                "or raise --death-timeout."
            ) from None


def _keywords(flags: dict[str, Any]) -> dict[str, Any]:
    tls = {name: flags.pop(flag) for flag, name in _TLS.items()}
    flags["security"] = {name: path for name, path in tls.items() if path}
    flags["port"] = flags.pop("nanny_port")
    # Drop the flags that were not given, so that the settings and Dask's config apply.
    return {k: v for k, v in flags.items() if v not in (None, (), {})}


async def _run(options: dict[str, Any]) -> None:
    workers = GPUWorkers(**options)

    async def serve() -> None:
        await workers
        await workers.finished()

    serving = asyncio.create_task(serve())
    for signum in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(signum, serving.cancel)
    await asyncio.wait([serving])
    await workers.close()
    if not serving.cancelled():
        serving.result()


if __name__ == "__main__":  # as dask-jobqueue runs a `worker_command`
    worker()
