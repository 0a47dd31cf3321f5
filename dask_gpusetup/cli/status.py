"""``dask gpusetup status``."""

from __future__ import annotations

import asyncio
import json
import logging
import ssl
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import click
import dask
from distributed import Security
from distributed.core import rpc

from dask_gpusetup.cli.output import one_line_errors, print_json, terminal_width
from dask_gpusetup.diagnostics.report import Report, ask_scheduler, report_as_text
from dask_gpusetup.errors import ConfigError, SetupError
from dask_gpusetup.values import checked, seconds

_FILE = click.Path(exists=True, dir_okay=False)
# The part of --timeout that workers get. The scheduler needs the rest to report which
# of them did not answer.
_WORKERS_SHARE = 0.5


@click.command()
@click.argument("address", required=False)
@click.option("--scheduler-file", metavar="FILE", help="Read the address from here.")
@click.option("--tls-ca-file", type=_FILE, help="The CA's certificate, in PEM format.")
@click.option("--tls-cert", type=_FILE, help="The client's certificate.")
@click.option("--tls-key", type=_FILE, help="The client's private key.")
@click.option(
    "--timeout",
    default="10s",
    show_default=True,
    metavar="TIME",
    help="The longest wait. A worker is marked as not answering after half of it.",
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.option("--watch", is_flag=True, help="Repeat until interrupted.")
@click.option(
    "--interval",
    default="2s",
    show_default=True,
    metavar="TIME",
    help="The pause between reports, with --watch.",
)
@one_line_errors()
def status(
    address: str | None,
    scheduler_file: str | None,
    tls_ca_file: str | None,
    tls_cert: str | None,
    tls_key: str | None,
    timeout: str,
    as_json: bool,
    watch: bool,
    interval: str,
) -> None:
    """Show what each worker of the scheduler at ADDRESS got, and what is wrong."""
    patience = checked("--timeout", timeout, seconds)
    pause = checked("--interval", interval, seconds)
    files = {
        "tls_ca_file": tls_ca_file,
        "tls_client_cert": tls_cert,
        "tls_client_key": tls_key,
    }
    given = {name: path for name, path in files.items() if path}
    address = _address(address, scheduler_file)
    if "://" not in address:
        address = f"{'tls' if given else 'tcp'}://{address}"
    arguments = _connection_arguments(address, given)
    # Dask logs a traceback for some failures that it raises as well.
    logging.disable(logging.ERROR)
    click.get_current_context().call_on_close(lambda: logging.disable(logging.NOTSET))

    with suppress(*([KeyboardInterrupt] if watch else [])), asyncio.Runner() as runner:
        while True:
            report = runner.run(_fetch(address, arguments, patience))
            if as_json:
                print_json(report.to_dict(), one_line=watch)
            else:
                text = report_as_text(report, terminal_width())
                if watch:
                    click.clear()
                click.echo(text + "\n" * watch)
            if not watch:
                return
            time.sleep(pause)


def _address(address: str | None, scheduler_file: str | None) -> str:
    if address and scheduler_file:
        raise ConfigError("Both an address and --scheduler-file are given. Keep one.")
    if scheduler_file:
        try:
            return str(json.loads(Path(scheduler_file).read_bytes())["address"])
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise ConfigError(
                f"{scheduler_file!r} gives no address ({type(error).__name__}: "
                f"{error}). Name the file that `dask scheduler --scheduler-file` wrote."
            ) from None
    if found := address or dask.config.get("scheduler-address", None):
        return str(found)
    raise ConfigError(
        "No scheduler is named. Give its address, --scheduler-file or "
        "DASK_SCHEDULER_ADDRESS."
    )


def _connection_arguments(address: str, tls_files: dict[str, str]) -> dict[str, Any]:
    fix = "Give --tls-ca-file, --tls-cert and --tls-key, in PEM format."
    try:
        arguments: dict[str, Any] = Security(**tls_files).get_connection_args("client")
    except OSError as error:
        raise ConfigError(f"The TLS files cannot be used ({error}). {fix}") from None
    if address.startswith("tls://") and not arguments["ssl_context"]:
        raise ConfigError(f"{address} needs TLS files. {fix}")
    return arguments


async def _fetch(address: str, arguments: dict[str, Any], timeout: float) -> Report:
    try:
        async with (
            # Connecting gives up a little sooner, since its error tells why.
            rpc(address, connection_args=arguments, timeout=timeout * 0.9) as scheduler,
            asyncio.timeout(timeout),
        ):
            return await ask_scheduler(scheduler, timeout * _WORKERS_SHARE)
    except SetupError:
        raise
    except Exception as error:
        raise SetupError(
            f"No scheduler answers at {address} ({_reason(error, timeout)})",
            "Check the address, its protocol and the TLS options, or raise --timeout",
        ) from None


def _reason(error: BaseException, timeout: float) -> str:
    while error.__cause__ and not isinstance(error, ssl.SSLError | TimeoutError):
        error = error.__cause__
    if isinstance(error, TimeoutError):
        return f"nothing came within {timeout:g} s"
    # Dask puts the connector's repr before the cause.
    return str(error).rpartition(">: ")[2] or type(error).__name__
