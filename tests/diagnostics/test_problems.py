"""What a report flags, given what the workers answered."""

import re

import pytest

from dask_gpusetup.diagnostics.report import build_report, report_as_text
from dask_gpusetup.diagnostics.spill_wait import SpillWait
from tests.diagnostics.commands import AWKWARD, AWKWARD_SHOWN

GiB = 2**30
SCHEDULER = {
    "address": "",
    "workers": 0,
    "threads": 0,
    "worker-ttl": 1,
    "extensions": [],
}
DASK = dict.fromkeys(["memory-target", "memory-spill", "memory-pause", "comm-timeouts"])


def answer(
    name, gpu, *also, per_gpu=1, peers=(), busy=(), asked=None, host="h", **facts
):
    """That of a worker with a set-up, on a host with three GPUs."""

    def device(index):
        names = {"uuid": f"GPU-{host}{index}", "name": "X", "model": "X"}
        return {"index": index, "total_memory": GiB, **names}

    own = [device(index) for index in (gpu, *also) if index is not None]
    slot = {
        "device": own[0] if own else None,
        "devices": own,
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
        "pid": 1,
        **{"state": "running", "tags": {}, "heartbeat": None, "transports": ["tcp"]},
        "dask": DASK,
        "record": {"slot": slot, "pieces": pieces},
        "host-gpus": [
            {**device(i), "total": GiB, "used": 0, "busy": i in busy} for i in range(3)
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
    own = [{"pool": f"Pool(<function upstream at 0x7f{i}a>)"} for i in (0, 1)]
    assert not flagged(answer("a", 0, asked=own[0]), answer("b", 1, asked=own[1]))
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


def holding(worker, *processes, stored=0):
    """Give the worker a context and stored data, and GPU 0 processes: (PID, GiB)."""
    gpu = worker["host-gpus"][0]
    gpu["processes"] = [
        {"pid": pid, "bytes": int(size * GiB), "name": None, "dask-worker": False}
        for pid, size in processes
    ]
    gpu["used"] = sum(process["bytes"] for process in gpu["processes"])
    status = {"allocated": 0, "reserved": int(stored * GiB)}
    pool = {"asked": "RMMPool()", "figures": {"maximum": None}, "status": status}
    worker["record"]["pieces"]["rmm-pool"] = pool | {"stands-down": False}
    return worker | {"cuda": {"uuid": "h0", "ordinal": 0}, "context": "alive"}


@pytest.mark.parametrize(
    ("processes", "stored", "message"),
    [
        ([(1, 0.9), (7, 0.1)], 0, None),
        ([(1, 0.1), (7, 0.75)], 0, "hold 768.00 MiB"),
        # In a container, NVML has another PID for the worker.
        ([(70, 0.9)], 0, None),
        ([(70, 0.9), (7, 0.1)], 0.8, None),
        ([(70, 0.25), (7, 0.75)], 0.25, "hold up to 768.00 MiB"),
    ],
)
def test_whose_memory_it_is(processes, stored, message):
    found = flagged(holding(answer("a", 0), *processes, stored=stored))
    assert list(found) == ["GPU held by others"] * bool(message)
    assert not message or message in found["GPU held by others"]


def test_in_a_container_a_pool_tells_that_a_worker_is_over_its_share():
    worker = holding(answer("a", 0, per_gpu=2), (70, 0.9), stored=0.9)
    assert list(flagged(worker)) == ["over its share"]
    worker["record"]["pieces"]["rmm-pool"]["asked"] = "RMMPool(managed=True)"
    assert not flagged(worker)


@pytest.mark.parametrize(
    ("processes", "message"),
    [
        ([(1, 0.1), (2, 0.75)], None),
        ([(1, 0.1), (2, 0.25), (7, 0.625)], "hold 640.00 MiB"),
        # In a container.
        ([(70, 0.1), (71, 0.75)], None),
        ([(70, 0.1), (71, 0.1), (7, 0.75)], "hold up to"),
    ],
)
def test_a_workers_child_is_no_stranger(processes, message):
    found = flagged(holding(answer("a", 0, children=[2]), *processes))
    assert list(found) == ["GPU held by others"] * bool(message)
    assert not message or message in found["GPU held by others"]


@pytest.mark.parametrize(
    ("sender", "receiver", "is_named"),
    [
        ({}, {}, True),
        ({"sent-through-host": {"b": GiB}}, {}, False),
        ({"sent-through-host": {"gone": 20 * GiB}}, {}, False),
        ({"nvlinks": []}, {}, False),
        ({}, {"gpu": 2}, False),
        ({}, {"gpu": 0}, False),
        ({}, {"host": "i"}, False),
        ({"transports": ["ucx:cuda_ipc"]}, {}, False),
    ],
)
def test_ucx_is_named_only_where_nvlink_would_carry_much(sender, receiver, is_named):
    sent = {"sent-through-host": {"b": 20 * GiB}, "nvlinks": [["GPU-h0", "GPU-h1"]]}
    workers = answer("a", 0) | sent | sender, answer("b", **{"gpu": 1} | receiver)
    found = flagged(*workers).get("unused NVLink", "")
    assert found.startswith("a sent 20.00 GiB of device data") == is_named


def test_dead_contexts_are_told_for_an_hour_or_while_their_gpu_has_no_worker():
    def found(*answers, action, ages, back=None):
        gpus = [{"index": 2, "uuid": "GPU-h2", "model": "X"}]
        came = {"worker": "tcp://z", "name": "z", "host": "h", "gpus": gpus}
        left = {"worker": "tcp://z", "action": action, "reason": "GPU-h2 has died"}
        facts = {
            "arrivals": [came | {"age": age} for age in (10**6, back) if age],
            "exits": [left | {"age": age, "time": 10**6 - age} for age in ages],
        }
        made = build_report({"scheduler": SCHEDULER, "workers": list(answers), **facts})
        return {problem.topic: problem.message for problem in made.problems}

    many = found(answer("a", 2), action="restart", ages=[10**5, 50, 40, 30, 20, 10])
    assert many["replaced worker"].count("worker z on h was replaced") == 3
    assert many["replaced worker"].endswith("and 2 more before that")
    assert not found(answer("a", 2), action="restart", ages=[10**5])
    assert not found(answer("a", 2), action="renew", ages=[10])
    assert list(found(answer("a", 0), action="leave", ages=[10**5])) == ["lost worker"]
    assert not found(answer("a", 0), action="leave", ages=[10**5], back=10)
    assert not found(action="leave", ages=[10**5])


def test_a_silent_workers_claim_is_not_another_clusters():
    a = answer("a", 0, per_gpu=2, claims=[0.5, 0.5])
    assert list(flagged(a)) == ["other cluster"]
    assert not flagged(a, answer("b", 0, per_gpu=2, claims=[0.5, 0.5]))
    known = {key: a[key] for key in ("address", "ip", "state", "threads", "tags")}
    heartbeat = {"gpu": {"index": 0, "uuid": "GPU-h0", "model": "X"}}
    silent = known | {"name": "b", "heartbeat": heartbeat, "error": "no answer"}
    assert list(flagged(a, silent)) == ["not answering"]


def test_workers_with_several_gpus_share_only_those_that_both_have():
    assert not flagged(answer("a", 0, 1, threads=8), answer("b", 2))
    assert "up to 5 tasks" in flagged(answer("a", 0, 1, threads=9))["threads"]
    overlap = made(answer("a", 0, 1), answer("b", 1))
    assert [gpu["workers"] for gpu in overlap.gpus] == [["a"], ["a", "b"], []]
    assert [worker["shared-with"] for worker in overlap.workers] == [["b"], ["a"]]
    assert overlap.problems[0].message == "a, b share GPU 1 on h, while GPU 2 is idle"
    # One idle GPU is no room for a pair.
    [problem] = made(answer("a", 0, 1), answer("b", 0, 1)).problems
    assert problem.message.startswith("a, b share GPUs 0, 1 on h, and their shares")
    assert "--workers-per-gpu" not in problem.fix


def pair(**second):
    """The answer of a worker on GPUs 1 and 0, with these facts of the second."""
    healthy = {"cuda": {"uuid": "h0", "ordinal": 1}, "context": "alive", "claims": [1]}
    first = healthy | {"cuda": {"uuid": "h1", "ordinal": 0}}
    return answer("a", 1, 0, **first, **{"other-gpus": [healthy | second]})


@pytest.mark.parametrize(
    ("second", "topic", "words"),
    [
        ({"cuda": {"uuid": "h2", "ordinal": 1}}, "wrong GPU", "assigned GPU-h0, but"),
        ({"context": "CUDA_ERROR_ASSERT"}, "dead context", "a on GPU 0 is dead"),
        ({"claims": [1, 1]}, "other cluster", "GPU 0 on h has, besides a"),
        ({"gpu-fault": {"cause": "GPU 0 is hot", "fix": "Wait"}}, "faulty GPU", "hot"),
    ],
)
def test_each_rule_holds_for_a_workers_second_gpu(second, topic, words):
    assert not flagged(pair())
    found = flagged(pair(**second))
    assert list(found) == [topic]
    assert words in found[topic]


def test_a_pool_on_one_gpu_does_not_explain_the_memory_of_another():
    def in_container(*reserved):
        worker = holding(pair(), (70, 0.2), (7, 0.7), stored=sum(reserved))
        status = worker["record"]["pieces"]["rmm-pool"]["status"]
        status["by-device"] = [{"allocated": 0, "reserved": n * GiB} for n in reserved]
        return flagged(worker | {"cuda": pair()["cuda"]})

    assert not in_container(0.2, 0.8)
    assert "of GPU 0 on h" in in_container(0.8, 0.2)["GPU held by others"]


def test_a_silent_worker_keeps_all_its_gpus():
    known = {key: pair()[key] for key in ("name", "address", "ip", "state", "threads")}
    gpus = [{"index": i, "uuid": f"GPU-h{i}", "model": "X"} for i in (1, 0)]
    heartbeat = {"gpu": gpus[0], "gpus": gpus}
    found = made(known | {"tags": {}, "heartbeat": heartbeat, "error": "no answer"})
    assert [gpu["workers"] for gpu in found.gpus] == [["a"], ["a"]]


def test_over_its_share_names_memory_share_and_shows_its_cap():
    worker = holding(answer("a", 0, per_gpu=2), (1, 0.9))
    assert "with MemoryShare" in made(worker).problems[0].fix
    capped = made(worker | {"cap": GiB // 4})
    assert capped.problems[0].message.endswith("MemoryShare caps it at 256.00 MiB")
    assert re.search(r"Held +Cap.*\n.*921.60 MiB +256.00 MiB", repr(capped))


def test_a_library_that_memory_share_could_not_cap():
    worker = answer("a", 0, asked={"memory-share": "MemoryShare()"})
    libraries = {"cupy": {"state": "capped"}, "jax": {"state": "failed", "error": "no"}}
    worker["record"]["pieces"]["memory-share"]["status"] = {"libraries": libraries}
    assert flagged(worker) == {
        "not capped": "on worker a, MemoryShare could not cap jax (no)"
    }
    assert "cupy=capped jax=failed" in repr(made(worker))


def test_a_card_that_workers_have_left_is_named_until_one_is_back_on_it():
    def found(*answers, age=0):
        gpu = {"index": 2, "uuid": "GPU-h2", "model": "X"}
        event = {"host": "h", "name": "z", "gpu": gpu, "cause": "it is lost", "fix": ""}
        facts = {"workers": list(answers), "departures": [event | {"age": age}]}
        report = build_report({"scheduler": SCHEDULER, **facts})
        return {problem.topic: problem.message for problem in report.problems}

    named = {"faulty GPU": "worker z has left h: it is lost"}
    assert found() == found(answer("a", 0), age=10**5) == named
    assert found(age=10**5) == found(answer("a", 2)) == {}
    crowd = [answer(name, 0, busy=[1]) for name in "ab"]
    assert list(found(*crowd)) == ["faulty GPU", "shared GPU"]


@pytest.mark.parametrize(
    ("waits", "threads", "idle", "percent"),
    [
        ([0.8] * 10, 1, 0, "80%"),
        ([0.8] * 10, 1, 40, "73%"),  # The task may have run into the idle second.
        ([0.8] * 10, 1, 61, None),
        ([0.8] * 10, 4, 0, None),
        ([0.4] * 30, 1, 0, None),
        ([1.0] * 3, 1, 0, None),
    ],
)
def test_only_recent_working_time_counts(waits, threads, idle, percent):
    record, total = SpillWait(), 0
    record.note(0, total, threads)
    for now, wait in enumerate([*waits, *[0] * idle], 1):
        total += wait
        record.note(now, total, threads if now <= len(waits) else 0)
    found = flagged(answer("a", 0, **{"spill-wait": record.recent(now)}))
    assert list(found) == ["mostly spilling"] * bool(percent)
    assert not percent or percent in found["mostly spilling"]


def test_many_workers_in_one_state_make_one_short_problem():
    found = made(*(answer(f"w{i}", None, state="paused") for i in range(50)))
    [problem] = found.problems
    assert problem.message.count("is paused") == 3
    assert problem.message.endswith("47 more workers")


def test_problems_have_units_and_no_backticks():
    def differing(*limits):
        asked = [{"spill": f"SpillPolicy(device_limit={n})"} for n in limits]
        return made(*(answer(f"w{i}", i, asked=a) for i, a in enumerate(asked)))

    problems = differing(GiB, GiB // 2)._repr_html_().partition("</ul>")[0]
    assert "device_limit=1.00 GiB) on w0; SpillPolicy(device_limit=512.00" in problems
    assert "<code>dask gpusetup plan</code>" in problems
    assert "`" not in problems
    assert str(GiB + 1) in differing(GiB, GiB + 1).problems[0].message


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
