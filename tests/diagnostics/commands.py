"""Run ``dask gpusetup`` and read web pages, as a user would."""

import json
import os
import subprocess
import sys
import urllib.request

#: A name that HTML, Rich, TeX, a metric label and a terminal would each act on.
AWKWARD = '<img src=x>[red]$$a$$"\\\x1b[2J'
#: The same, as it is printed.
AWKWARD_SHOWN = AWKWARD.replace("\x1b", "\\x1b")

# Spares the test the second that `dask` takes to load every other package's commands.
# Ctrl-C is heard, as in a terminal, though a shell's background job ignores it.
_MAIN = """
import signal
from dask_gpusetup.cli import gpusetup
signal.signal(signal.SIGINT, signal.default_int_handler)
gpusetup()
"""
GPUSETUP = (sys.executable, "-c", _MAIN)


def gpusetup(*arguments, env=None, cwd=None, wrap=list):
    return subprocess.run(
        wrap([*GPUSETUP, *map(str, arguments)]),
        env=os.environ | (env or {}),
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=170,
    )


def as_json(done, status=0):
    assert done.returncode == status, done.stdout + done.stderr
    return json.loads(done.stdout)


def fetch(port, path):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://127.0.0.1:{port}/{path}", timeout=120) as response:
        return response.read().decode()
