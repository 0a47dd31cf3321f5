"""A host of the test's own: Linux namespaces with only loopback in them.

Servers there can keep their usual ports and reach nothing outside. When the test's
function returns or runs out of time, the kernel ends every process in it.
"""

import functools
import importlib.util
import os
import shutil
import socket
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

from dask_gpusetup.testing._call import call_in_process
from tests.harness import Command, missing, wait_until

NAME = "testhost"
#: Below pytest's own limit, so that the logs are still shown.
TIMEOUT = 170
#: Where .ci/install-servers puts what apt does not install.
_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
_PATH = [
    Path(sys.executable).parent,
    os.environ["PATH"],
    _CACHE / "dask-gpusetup/servers/bin",
    "/usr/sbin",
]
PATH = os.pathsep.join(map(str, _PATH))
_UNSHARE = [
    *("unshare", "--net", "--uts", "--mount", "--pid", "--fork", "--kill-child"),
    "--mount-proc",
    *([] if os.geteuid() == 0 else ["--map-root-user"]),
]
# Name look-up wants an address besides 127.0.0.1. The shell stays, to reap orphans.
_INIT = f"""
set -e
hostname {NAME}
ip link set lo up
ip address add 127.0.0.2/8 dev lo
mount --bind "$0/hosts" /etc/hosts
mount --bind "$0/nsswitch.conf" /etc/nsswitch.conf
"$@"
exit
"""


def need(*programs, install):
    if absent := [name for name in programs if not shutil.which(name, path=PATH)]:
        missing(f"{absent[0]} is not installed: {install}, or run .ci/install-servers")


def need_unpacked(server):
    """Return the ``usr`` of a server whose Debian packages have been unpacked."""
    root = _CACHE / "dask-gpusetup" / server
    if not (root / "complete").exists():
        missing(f"{server} is not unpacked: run .ci/install-servers")
    return root / "usr"


def need_root(server):
    if os.geteuid():
        missing(f"{server} switches users, so run this test as root")


@functools.cache
def _why_no_namespaces():
    trial = subprocess.run([*_UNSHARE, "true"], capture_output=True, text=True)
    return trial.returncode and (trial.stderr.strip() or "unshare failed")


class Host:
    """``server`` is entered on the host, with `directory`, around each `run`.

    Processes there are root or, with ``user``, seem to be that user. Either way they
    own the files that the test owns.
    """

    def __init__(self, directory, server=None, user=None):
        need("unshare", "ip", install="apt install util-linux iproute2")
        if reason := _why_no_namespaces():
            missing(f"cannot make namespaces: {reason}")
        self.directory = directory
        self._server = server
        become = ["unshare", f"--map-user={user}", f"--map-group={user}"]
        self._become = become if user else []
        (directory / "hosts").write_text(f"127.0.0.1 {NAME} localhost\n")
        (directory / "nsswitch.conf").write_text(
            "passwd: files\ngroup: files\nhosts: files\n"
        )

    def run(self, function, *args, timeout=TIMEOUT):
        """Return ``function(*args)``, as called in a new process on a fresh host.

        With a server, what that yields is the first argument. If the test has made a
        simulator, the process and its children run on it.
        """
        call = (self._server, self.directory, function, args)
        python = [
            *(*_UNSHARE, "bash", "-c", _INIT, str(self.directory), *self._become),
            # This limit holds even if pytest is killed.
            *("timeout", "--signal=KILL", str(timeout + 10), sys.executable),
        ]
        proxies = {name: None for name in os.environ if name.lower().endswith("_proxy")}
        try:
            return call_in_process(
                _call, call, {"PATH": PATH, **proxies}, timeout, python
            )
        except BaseException:
            for log in sorted(self.directory.rglob("*.log")):
                print(f"--- {log}\n{log.read_text(errors='replace')[-2000:]}")
            raise


def _call(server, directory, function, args):
    os.chdir(directory)
    with server(directory) if server else nullcontext() as running:
        return function(running, *args) if server else function(*args)


def start(name, *argv, env=None, cwd=None):
    """On a host: start a command, which logs to ``NAME.log`` and ends with the host."""
    return Command(argv, Path(f"{name}.log").absolute(), env, cwd)


def output(*argv, text=None):
    """On a host: run a command that must succeed, and return what it prints."""
    done = subprocess.run(argv, input=text, capture_output=True, text=True)
    assert not done.returncode, done.stdout + done.stderr
    return done.stdout.strip()


def add_name(name, address="127.0.0.1"):
    """On a host: make a name resolve."""
    assert socket.gethostname() == NAME
    with open("/etc/hosts", "a") as hosts:
        hosts.write(f"{address} {name}\n")


def wait_for(condition, what, *commands):
    """`wait_until`, but fail at once if one of the commands has ended."""

    def check():
        for command in commands:
            assert command.process.poll() is None, command.output
        return condition()

    return wait_until(check, what, TIMEOUT)


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def need_package(module, package):
    if not importlib.util.find_spec(module):
        missing(f"{module} is not installed: pip install '{package}'")
