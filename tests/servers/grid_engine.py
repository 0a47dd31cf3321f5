"""A one-node Grid Engine that hands out GPUs, and names them in ``SGE_HGR_gpu``.

The free Grid Engine counts GPUs, but has no resource maps. So the queue's starter
picks the ones that a job gets, and sets the variable as the commercial versions do.
"""

import os
import re
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.servers import host

#: The GPUs that jobs get, in this order. Others' jobs are taken to have the rest.
FREE_GPUS = (5, 1, 4, 2)
_PORTS = {"SGE_QMASTER_PORT": "6444", "SGE_EXECD_PORT": "6445"}
_STARTER = """#!/bin/bash
wanted=$(qstat -j "$JOB_ID" | grep -oP '^hard resource_list:.*\\bgpu=\\K\\d+')
granted=()
for gpu in {gpus}; do
    if ((${{#granted[@]}} < wanted)) && mkdir "{root}/gpu$gpu" 2>/dev/null; then
        granted+=("$gpu")
    fi
done
[ -z "$wanted" ] || export SGE_HGR_gpu="${{granted[*]}}"
# `qsub -V` drops the library path, on which the simulated driver is.
LD_LIBRARY_PATH="{libraries}" exec "$@"
"""


class GridEngine:
    """Its one queue has the consumable ``gpu``. A job's GPUs are not used again."""

    def jobs(self):
        """The ids of the jobs that are pending or running."""
        return re.findall(r"^ *(\d+) ", host.output("qstat"), re.MULTILINE)


@pytest.fixture
def grid_engine(tmp_path):
    """A `Host` whose ``run(function)`` calls ``function(GridEngine)``.

    Make a simulator with six GPUs first. Jobs inherit its variables.
    """
    usr = host.need_unpacked("gridengine")
    host.need_package("dask_jobqueue", "dask-jobqueue")
    host.need_root("Grid Engine")
    return host.Host(tmp_path, lambda directory: _running(directory / "sge", usr))


@contextmanager
def _running(root, usr):
    # Debian's build looks for its libraries here alone. The mount goes with the host.
    programs = Path("/usr/lib/gridengine")
    layers = f"lowerdir={usr}/lib:/usr/lib"
    host.output("mount", "-t", "overlay", "-o", layers, "none", "/usr/lib")
    os.environ.update(_PORTS, SGE_ROOT=str(root), SGE_CELL="default")
    os.environ["PATH"] = f"{programs}{os.pathsep}{os.environ['PATH']}"
    _make_cell(root, programs, usr / "share/gridengine")
    foreground = {"SGE_ND": "1"}
    master = host.start("qmaster", "sge_qmaster", env=foreground)
    host.wait_for(_master_answers, "the master", master)
    _add_queue(root)
    node = host.start("execd", "sge_execd", env=foreground)
    host.wait_for(lambda: not host.output("qstat", "-f", "-qs", "u"), "a node", node)
    yield GridEngine()


def _master_answers():
    if not host.listens(int(_PORTS["SGE_QMASTER_PORT"])):
        return False
    return not subprocess.run(["qconf", "-sh"], capture_output=True).returncode


def _make_cell(root, programs, defaults):
    common = root / "default/common"
    for folder in (common, root / "master", root / "database", root / "node"):
        folder.mkdir(parents=True)
    architecture = host.output(defaults / "util/arch")
    for name in ("bin", "lib", "utilbin"):
        (root / name).mkdir()
        (root / name / architecture).symlink_to(programs)
    (common / "act_qmaster").write_text(f"{host.NAME}\n")
    (common / "sge_request").write_text("-V\n")
    bootstrap = _with(
        (defaults / "default-bootstrap").read_text(),
        admin_user="none",
        binary_path=programs,
        qmaster_spool_dir=root / "master",
        spooling_params=root / "database",
    )
    (common / "bootstrap").write_text(bootstrap)
    configuration = _with(
        (defaults / "default-configuration").read_text(),
        execd_spool_dir=root / "node",
        load_report_time="00:00:01",
        mailer=shutil.which("true"),
        min_gid=0,
        min_uid=0,
    )
    (root / "global").write_text(configuration)
    host.output("spoolinit", "berkeleydb", "libspoolb", root / "database", "init")
    for kind, source in {
        "configuration": root / "global",
        "complexes": defaults / "util/resources/centry",
        "usersets": defaults / "util/resources/usersets",
        "managers": "root",
    }.items():
        host.output("spooldefaults", kind, source)


def _add_queue(root):
    starter = root / "starter"
    gpus, libraries = " ".join(map(str, FREE_GPUS)), os.environ["LD_LIBRARY_PATH"]
    starter.write_text(_STARTER.format(gpus=gpus, libraries=libraries, root=root))
    starter.chmod(0o755)
    host.output("qconf", "-as", host.NAME)
    _load("-Mc", host.output("qconf", "-sc") + "\ngpu gpu INT <= YES YES 0 0")
    _load("-Msconf", _with(host.output("qconf", "-ssconf"), schedule_interval="0:0:1"))
    queue = _with(
        host.output("qconf", "-sq"),
        qname="all.q",
        hostlist=host.NAME,
        complex_values=f"gpu={len(FREE_GPUS)}",
        load_thresholds="NONE",
        pe_list="NONE",
        starter_method=starter,
        slots=32,
    )
    _load("-Aq", queue)


def _load(flag, text):
    Path("qconf-input").write_text(text + "\n")
    host.output("qconf", flag, "qconf-input")


def _with(text, **values):
    """A configuration in Grid Engine's format, with these values changed."""
    for name, value in values.items():
        text, found = re.subn(rf"(?m)^{name}\s.*", f"{name} {value}", text)
        assert found, f"no {name} in {text}"
    return text
