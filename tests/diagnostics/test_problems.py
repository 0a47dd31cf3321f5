"""What a report flags, given what the workers answered."""

import pytest

from dask_gpusetup.diagnostics.report import build_report, report_as_text
from tests.diagnostics.commands import AWKWARD, AWKWARD_SHOWN

SCHEDULER = {
    "address": "",
    "workers": 0,
    "threads": 0,
    "worker-ttl": 1,
    "extensions": [],
}
DASK = dict.fromkeys(["memory-target", "memory-spill", "memory-pause", "comm-timeouts"])


def answer(name, gpu, *, per_gpu=1, peers=(), busy=(), asked=None, host="h", **facts):
    """That of a worker with a set-up, on a host with three GPUs."""

    def device(index):
        return {"index": index, "uuid": f"GPU-{host}{index}", "name": "X", "model": "X"}

    slot = {
        "device": None if gpu is None else device(gpu),
        "peers": list(map(device, peers)),
        "index": 0,
        "workers_per_gpu": per_gpu,
    }
    pieces = {
        section: {"asked": text, "stands-down": False, "figures": {}, "status": {}}
        for section, text in (asked or {"cuda-context": "CUDAContext()"}).items()
    }
    return {
        **{"name": name, "address": name, "ip": host, "hostname": host, "threads": 1},
        **{"state": "running", "tags": {}, "heartbeat": None, "transports": ["tcp"]},
        "dask": DASK,
        "record": {"slot": slot, "pieces": pieces},
        "host-gpus": [
            {**device(i), "total": 8, "used": 0, "busy": i in busy} for i in range(3)
        ],
        **facts,
    }


def made(*answers):
    return build_report({"scheduler": SCHEDULER, "workers": list(answers)})


def flagged(*answers):
    return {problem.topic: problem.message for problem in made(*answers).problems}


@pytest.mark.parametrize(
    ("options", "topics"),
    [
        ({}, ["idle GPU"]),
        ({"busy": [1, 2]}, ["shared GPU"]),
        ({"per_gpu": 2}, []),
        ({"per_gpu": 2, "peers": [1]}, ["idle GPU"]),
        ({"per_gpu": 2, "peers": [1], "busy": [1]}, []),
    ],
)
def test_two_workers_on_one_gpu(options, topics):
    found = flagged(answer("a", 0, **options), answer("b", 0, **options))
    assert list(found) == topics


def test_an_idle_gpu_of_another_host_is_no_choice():
    full = {"busy": [1, 2]}
    workers = answer("a", 0, **full), answer("b", 0, **full), answer("c", 0, host="i")
    assert list(flagged(*workers)) == ["shared GPU"]


def test_containers_that_give_one_machine_several_names():
    a, b = answer("a", 0) | {"hostname": "one"}, answer("b", 0) | {"hostname": "two"}
    expected = {"idle GPU": "a, b share GPU 0 on one, while GPUs 1, 2 are idle"}
    assert flagged(a, b) == flagged(b, a) == expected


def test_settings_differ_only_among_workers_of_a_kind():
    pooled = {"cuda-context": "CUDAContext()", "pool": "Pool(1)"}
    assert flagged(answer("a", 0), answer("b", 1, asked=pooled)) == {
        "settings differ": "pool is none on a; Pool(1) on b"
    }
    assert flagged(answer("a", 0), answer("b", 1, transports=["ucx:tcp"])) == {
        "settings differ": "transports is tcp on a; ucx:tcp on b"
    }
    assert not flagged(answer("a", 0), answer("b", 1, asked=pooled, group="big"))
    assert not flagged(answer("a", None), answer("b", 1, asked=pooled))
    own = [{"device-assignment": f"DeviceAssignment(devices=({i},))"} for i in (0, 1)]
    assert not flagged(answer("a", 0, asked=own[0]), answer("b", 1, asked=own[1]))


def test_the_driver_is_believed_over_the_assignment():
    found = made(answer("a", 0, cuda={"uuid": "h2", "ordinal": 0}))
    assert found.workers[0]["gpu"]["index"] == 2
    assert [problem.topic for problem in found.problems] == ["wrong GPU"]
    late = answer("a", 2, cuda={"uuid": "h2", "ordinal": 2})
    assert list(flagged(late)) == ["not device 0"]


def test_threads_ucx_and_a_broken_piece():
    assert list(flagged(answer("a", 0, threads=16))) == ["threads"]
    assert not flagged(answer("a", None, threads=16))
    ucx = answer("a", 0, asked={"ucx-config": "UCXConfig()"})
    ucx["record"]["pieces"]["ucx-config"]["status"] = {"warnings": ["no link"]}
    assert flagged(ucx) == {"UCX": "on a, no link"}
    broken = answer("a", 0, record=None, visible="0", **{"record-error": "KeyError"})
    assert list(flagged(broken)) == ["piece"]


@pytest.mark.parametrize("width", [None, 100])
def test_names_stay_text_and_sort_by_number(width):
    names = ["w-10", "w-9", "w-²"]
    found = made(*(answer(name, 0, host=AWKWARD, group=AWKWARD) for name in names))
    assert [worker["name"] for worker in found.workers] == ["w-9", "w-10", "w-²"]
    text = report_as_text(found, width)
    assert "\x1b" not in text
    assert text.count("[red]") >= 6
    assert f"share GPU 0 on {AWKWARD_SHOWN}" in text
    assert "<img" not in found._repr_html_()
    assert "mathjax_ignore" in found._repr_html_().partition(">")[0]
