"""What every worker of a cluster really got."""

from __future__ import annotations

import asyncio
import json
import pickle
from dataclasses import asdict, dataclass, field
from typing import Any

from distributed import Client, Scheduler

from dask_gpusetup.compat.remote import FunctionSource
from dask_gpusetup.diagnostics import scheduler_facts, worker_facts
from dask_gpusetup.diagnostics.finding import Finding
from dask_gpusetup.diagnostics.incidents import with_incidents
from dask_gpusetup.diagnostics.on_worker import ARRIVALS
from dask_gpusetup.diagnostics.problems import find_problems
from dask_gpusetup.diagnostics.tables import tables
from dask_gpusetup.diagnostics.text import (
    as_text,
    escaped,
    printable,
    prose_as_html,
    table_as_html,
    table_as_text,
)
from dask_gpusetup.diagnostics.workers import Facts, gpu_entries, worker_entries
from dask_gpusetup.errors import ConfigError, SetupError
from dask_gpusetup.runtime import departure
from dask_gpusetup.runtime.gpu_watch import FAULTY_CARDS
from dask_gpusetup.values import checked, seconds

# The time that the scheduler may take, beyond its wait for the workers.
_SCHEDULER_SECONDS = 30
_DESCRIBE = FunctionSource(worker_facts.describe)
_TOPICS = {"departures": FAULTY_CARDS, "exits": departure.TOPIC, "arrivals": ARRIVALS}


@dataclass(frozen=True, repr=False)
class Report:
    """A snapshot of a cluster. It prints as tables, in a terminal and in Jupyter.

    Attributes
    ----------
    scheduler, workers, gpus, record
        Plain data, as under those keys of `to_dict`.
    problems
        What is wrong, as objects with ``level``, ``topic``, ``message`` and ``fix``.
    """

    scheduler: Facts
    workers: list[Facts]
    gpus: list[Facts]
    problems: list[Finding]
    record: Facts = field(default_factory=lambda: {"tasks": [], "gpus": []})

    def to_dict(self) -> dict[str, Any]:
        """Return plain data, as ``dask gpusetup status --json`` prints it.

        Sizes are in bytes, and times in seconds since 1970. What a worker lacks or
        could not say is ``None`` or empty.

        Returns
        -------
        dict
            - ``scheduler``: ``address``, ``workers``, ``threads``, ``worker-ttl``,
              ``extensions``.
            - ``problems``, faults first: ``level`` (``"fault"`` or ``"warning"``),
              ``topic``, ``message``, ``fix``.
            - ``gpus``, each GPU or MIG instance: ``host``, ``index``, ``uuid``,
              ``model``, ``total``, ``used``, ``busy`` (it has a process),
              ``processes``, ``workers``, ``fault``, ``left-for`` (the fault for which
              a worker left it), ``dead-contexts``.
            - ``record``, since the scheduler started: ``tasks``, with ``name``,
              ``count``, ``peak``, ``latest-peak``, ``spill-wait``; and ``gpus``, with
              ``host``, ``index``, ``uuid``, ``model``, ``seconds``, and the fractions
              ``with-task`` and ``with-kernel``.
            - ``workers``, each with the keys below.

        Notes
        -----
        The keys of a worker:

        - ``name``, ``address``, ``host``, ``pid``, ``group``, ``threads``, ``cpus``,
          ``tags`` (its resources), ``transports``, ``dask`` (memory limits and
          timeouts), ``plugins`` (other packages').
        - ``state``: Dask's status, or ``"not answering"`` with the reason in ``error``.
        - ``pieces``, by section: ``asked``, ``stands-down`` (it is inactive for want of
          a GPU), the planned ``figures`` and the live ``status``; or ``pieces-error``.
        - ``slot``, ``visible`` (``CUDA_VISIBLE_DEVICES``), ``shared-with`` (other
          workers on its GPUs), ``children`` (descendants that have loaded CUDA).
        - Of its first GPU: ``gpu`` (``index``, ``uuid``, ``model``), ``cuda`` (where
          CUDA has started), ``context`` (``"alive"``, ``"absent"`` or an error),
          ``claims`` (each claimant's fraction), ``gpu-fault``.
        - ``gpus``: those figures for each of its GPUs, with ``assigned``, ``held``,
          ``cap``, ``data``, ``limit``, ``pool-allocated``, ``pool-reserved``,
          ``moved``.
        - ``dead-since``: when a context was first found dead.
        - ``held`` (on its GPUs, by NVML, with its children's), ``host-memory``,
          ``pool`` (``allocated``, ``reserved``, ``maximum``), ``memory`` (device data
          on ``device``, ``host`` and ``disk``).
        - ``spill``: ``count``, ``bytes`` and ``seconds``, under ``spill`` and
          ``unspill``. ``spill-wait``: the ``seconds`` that tasks waited for those in
          the last minute, of ``busy-seconds``.
        - ``sent-through-host``: device data sent as host bytes, by receiver. If there
          is any, ``nvlinks`` has the pairs of UUIDs that NVLink joins.
        """
        return {**vars(self), "problems": [asdict(p) for p in self.problems]}

    def __repr__(self) -> str:
        return report_as_text(self)

    def _repr_html_(self) -> str:
        parts = [f"<p>{escaped(line)}</p>" for line in _heading(self)]
        parts += [
            problems_as_html(self),
            *map(table_as_html, tables(self.workers, self.gpus, self.record)),
        ]
        # Or else Jupyter would typeset a name that looks like TeX.
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def report(client: Client, timeout: float | str = 5) -> Report:
    """Ask every worker for its GPU, pieces and memory, and flag what is wrong.

    This starts no CUDA, waits for no kernel and disturbs no graph capture.

    Parameters
    ----------
    client
        A connected client. If it is asynchronous, await the result.
    timeout
        Seconds, or text like ``"500ms"``, after which a worker is marked as not
        answering. It then keeps the GPU and memory of its last heartbeat.

    Returns
    -------
    Report
        Print it, or see `Report.to_dict`.

    Raises
    ------
    ConfigError
        If `client` is not connected, or `timeout` is not a length of time.
    SetupError
        If the scheduler cannot ask its workers. It needs distributed 2025.7 or later.
    TimeoutError
        If the scheduler does not answer.

    Notes
    -----
    - Only the client needs this package, and versions of Python may differ. The
      scheduler's handler ``run_function`` must not be blocked, nor ``run`` on a worker
      without a set-up. Dask logs a line on the scheduler for each report.
    - Indices, models and idle GPUs are known only where workers have ``nvidia-ml-py``,
      and a card's faults only where they have this package. A context that was reset is
      found only with `CUDAContext` or `HealthCheck`.
    - Until CUDA starts in a worker, its GPU is the one that it was assigned, or else
      the first of ``CUDA_VISIBLE_DEVICES``, counted in PCI order.
    - In a container NVML may give the host's PIDs. Other processes' memory is then an
      upper bound. Another cluster's workers are seen only if they share the claims
      directory, or the user and the container.

    Examples
    --------
    >>> from distributed import Client
    >>> from dask_gpusetup import local_cluster, report
    >>> with local_cluster(n_workers=1, dashboard_address=None) as cluster:
    ...     with Client(cluster) as client:
    ...         found = report(client, timeout=30)
    >>> len(found.workers), len(found.gpus), found.problems
    (1, 4, [])
    """
    if getattr(client, "scheduler", None) is None or not hasattr(client, "submit"):
        raise ConfigError(
            f"report() takes a connected Client, not {client!r}. "
            "Write it like report(Client(cluster))."
        )
    timeout = checked("timeout", timeout, seconds)
    found: Report = client.sync(_fetch, client.scheduler, timeout)
    return found


async def _fetch(connection: Any, timeout: float) -> Report:
    patience = timeout + _SCHEDULER_SECONDS
    try:
        async with asyncio.timeout(patience):
            return await ask_scheduler(connection, timeout)
    except TimeoutError:
        raise TimeoutError(
            f"The scheduler did not answer within {patience:g} s. See its log."
        ) from None


async def ask_scheduler(connection: Any, timeout: float) -> Report:
    """Get a report through a connection such as ``Client.scheduler``."""
    response = await connection.run_function(
        function=pickle.dumps(FunctionSource(scheduler_facts.collect)),
        args=pickle.dumps((pickle.dumps(_DESCRIBE), _TOPICS, timeout)),
    )
    if response is None:  # Dask's servers answer so to a request that they lack.
        raise OSError("that is a worker or a nanny")
    if response["status"] != "OK":
        raise SetupError(
            f"the scheduler could not ask its workers ({response['exception_text']})",
            "See the scheduler's log. It needs distributed 2025.7 or later",
        )
    return build_report(json.loads(response["result"]))


async def ask_workers(scheduler: Scheduler, timeout: float) -> Report:
    """Get a report from inside the scheduler."""
    describe = pickle.dumps(_DESCRIBE)
    facts = await scheduler_facts.collect(describe, _TOPICS, timeout, scheduler)
    return build_report(json.loads(facts))


def build_report(facts: dict[str, Any]) -> Report:
    for worker in facts["workers"]:
        worker.update(json.loads(worker.pop("answer", "{}")))
    workers = worker_entries(facts["workers"])
    gpus = with_incidents(gpu_entries(facts["workers"], workers), facts)
    problems = find_problems(workers, gpus)
    return Report(facts["scheduler"], workers, gpus, problems, _record(facts))


def _record(facts: Facts) -> Facts:
    """The scheduler's totals, with each name's latest peak on the present workers."""
    record: Facts = facts.get("record", {"tasks": [], "gpus": []})
    latest = [w["latest-peaks"] for w in facts["workers"] if w.get("latest-peaks")]
    for task in record["tasks"]:
        found = (peaks[task["name"]] for peaks in latest if task["name"] in peaks)
        _, task["latest-peak"] = max(found, default=(0, None))
    return record


def _heading(report: Report) -> list[str]:
    scheduler = report.scheduler
    in_use = sum(bool(gpu["workers"]) for gpu in report.gpus)
    return [
        f"Scheduler {scheduler['address']}: workers={scheduler['workers']} "
        f"threads={scheduler['threads']} gpus={in_use} "
        f"worker-ttl={as_text(scheduler['worker-ttl'])}",
        f"Extensions: {', '.join(scheduler['extensions'])}",
    ]


def report_as_text(report: Report, width: int | None = None) -> str:
    parts = ["\n".join(map(printable, _heading(report)))]
    parts += [
        f"{table.title}\n{table_as_text(table.headings, table.rows, width)}"
        for table in tables(report.workers, report.gpus, report.record)
    ]
    # Last, where a terminal leaves them in view.
    problems = [
        f"{p.level.title()}: {printable(p.message)}.\n  Fix: {p.fix}."
        for p in report.problems
    ]
    return "\n\n".join([*parts, "\n".join(problems) or _all_is_well(report)])


def problems_as_html(report: Report) -> str:
    items = "".join(
        f'<li class="{p.level}"><b>{p.level.title()}:</b> {prose_as_html(p.message)}.'
        f"<br><i>Fix:</i> {prose_as_html(p.fix)}.</li>"
        for p in report.problems
    )
    return f"<ul>{items}</ul>" if items else f"<p>{_all_is_well(report)}</p>"


def _all_is_well(report: Report) -> str:
    # An adaptive cluster is often empty, so that is no problem, and no health either.
    if not report.workers:
        return (
            "There are no workers, so no task can run. Start some, or see their logs."
        )
    return "No problems found."
