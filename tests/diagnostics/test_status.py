import json
import signal
import socket

import pytest
from click.testing import CliRunner
from distributed import LocalCluster, Security

from dask_gpusetup import report
from dask_gpusetup.cli.status import status
from tests.diagnostics.commands import (
    AWKWARD,
    AWKWARD_SHOWN,
    GPUSETUP,
    as_json,
    gpusetup,
)
from tests.harness import LOOPBACK, PRELOAD, missing, wait_until


def test_it_prints_tables_and_watches_until_interrupted(simulator, cluster):
    watching = cluster.run(
        *(*GPUSETUP, "status", "--watch", "--json"),
        *("--interval", "100ms", "--timeout", "120"),
        env={"DASK_SCHEDULER_ADDRESS": cluster.address},
    )

    def counts():
        lines = watching.output.split("\n")[:-1]
        return {len(json.loads(line)["workers"]) for line in lines}

    wait_until(counts)
    assert str(report(cluster.client)).endswith("see their logs.")
    cluster.worker(*PRELOAD, "--name", AWKWARD)
    wait_until(lambda: counts() == {0, 1})
    watching.process.send_signal(signal.SIGINT)
    assert watching.process.wait(120) == 0

    done = gpusetup("status", cluster.address, "--timeout", "120")
    assert (done.returncode, done.stderr) == (0, "")
    row = next(line for line in done.stdout.splitlines() if simulator.uuids[0] in line)
    assert row.endswith(AWKWARD_SHOWN)
    assert done.stdout.endswith("No problems found.\n")

    [worker] = cluster.wait_for(1)
    mistaken = CliRunner().invoke(status, [worker, "--timeout", "120"])
    assert f"at {worker} (that is a worker or a nanny)" in mistaken.output


def test_tls(tmp_path):
    try:
        security = Security.temporary()
    except ImportError:
        missing("install cryptography")
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    certificate.write_text(security.tls_client_cert)
    key.write_text(security.tls_client_key)
    with LocalCluster(
        n_workers=1,
        processes=False,
        protocol="tls://",
        security=security,
        scheduler_kwargs={"dashboard": False},
        worker_dashboard_address="127.0.0.1:0",
        **LOOPBACK,
    ) as local:
        address = local.scheduler_address
        done = gpusetup(
            *("status", address.removeprefix("tls://"), "--json", "--timeout", "120"),
            *(
                "--tls-ca-file",
                certificate,
                "--tls-cert",
                certificate,
                "--tls-key",
                key,
            ),
        )
        assert as_json(done)["workers"][0]["transports"] == ["tls"]
        refused = gpusetup("status", address, "--timeout", "2")
    assert (refused.returncode, len(refused.stderr.splitlines())) == (1, 1)
    assert "TLS" in refused.stderr


@pytest.mark.parametrize("listening", [False, True])
def test_an_unreachable_scheduler_gives_one_line(listening):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        if listening:
            silent.listen()
        address = f"tcp://127.0.0.1:{silent.getsockname()[1]}"
        done = gpusetup("status", address, "--timeout", "500ms")
    assert (done.returncode, done.stdout) == (1, "")
    [line] = done.stderr.splitlines()
    assert line.startswith(f"Error: No scheduler answers at {address} (")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "No scheduler is named"),
        (["127.0.0.1:1", "--scheduler-file", "x"], "Keep one"),
        (["--scheduler-file", "absent.json"], "gives no address"),
        (["--scheduler-file", __file__], "gives no address"),
        (["127.0.0.1:1", "--timeout", "never"], "not a length of time"),
        (["127.0.0.1:1", "--tls-ca-file", __file__], "needs TLS files"),
        (
            ["127.0.0.1:1", "--tls-ca-file", __file__, "--tls-cert", __file__],
            "TLS files cannot be used",
        ),
        (["nothing://127.0.0.1:1"], "unknown address scheme"),
    ],
)
def test_bad_arguments(arguments, message):
    result = CliRunner().invoke(status, arguments)
    [line] = result.output.splitlines()
    assert result.exit_code == 1
    assert message in line
