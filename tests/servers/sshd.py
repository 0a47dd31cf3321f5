"""OpenSSH's server, with keys of its own."""

import os
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.servers import host

_CONFIG = """
ListenAddress 127.0.0.1
HostKey {directory}/host_key
AuthorizedKeysFile {directory}/user_key.pub
PasswordAuthentication no
PermitRootLogin prohibit-password
StrictModes no
PidFile none
SetEnv {variables}
"""


@pytest.fixture
def sshd(simulator, tmp_path):
    """A `Host` whose ``run(function)`` calls ``function(connect_options)``."""
    host.need("sshd", "ssh-keygen", install="apt install openssh-server")
    host.need_package("asyncssh", "asyncssh")
    host.need_root("sshd")
    names = [*simulator.env, "PYTHONPATH", "DASK_TEMPORARY_DIRECTORY"]
    return host.Host(tmp_path, lambda directory: _running(directory, names))


@contextmanager
def _running(directory, passed_on):
    for key in ("host_key", "user_key"):
        subprocess.run(
            ["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", key], check=True
        )
    variables = {"HOME": directory, **{name: os.environ[name] for name in passed_on}}
    Path("sshd_config").write_text(
        _CONFIG.format(
            directory=directory,
            variables=" ".join(f'"{k}={v}"' for k, v in variables.items()),
        )
    )
    Path("known_hosts").write_text(f"127.0.0.1 {Path('host_key.pub').read_text()}")
    # sshd insists on this directory. The mount is gone with the host.
    subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "mode=755", "none", "/run"], check=True
    )
    Path("/run/sshd").mkdir(0o755)
    server = host.start("sshd", shutil.which("sshd"), "-D", "-e", "-f", "sshd_config")
    host.wait_for(lambda: host.listens(22), "sshd", server)
    yield {
        "client_keys": [str(directory / "user_key")],
        "known_hosts": str(directory / "known_hosts"),
        "agent_path": None,
        "config": None,
    }
