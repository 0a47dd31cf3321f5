"""Profiles: the built-in ones, users' own, files as people write them, and limits."""

import random

import dask
import pytest
import yaml

from dask_gpusetup import (
    ConfigError,
    CPUAffinity,
    CUDAContext,
    DeviceAssignment,
    GPUSetup,
    HealthCheck,
    MemoryShare,
    PreImport,
    ResourceTags,
    RMMPool,
    SpillPolicy,
    UCXConfig,
)
from dask_gpusetup.settings.profiles import LONGEST_CHAIN, built_in_names
from dask_gpusetup.settings.yaml_file import MOST_BYTES, MOST_DEPTH, MOST_VALUES
from tests.harness import setup_from_flags

NO_SPILL = GPUSetup(
    DeviceAssignment(), CPUAffinity(), CUDAContext(), HealthCheck(), ResourceTags()
)
DEFAULT = NO_SPILL | SpillPolicy()
SEEDS = range(10)


@pytest.fixture
def load(tmp_path):
    def from_file(content, name="profile.yaml"):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return GPUSetup.from_profile(path)

    return from_file


def test_the_built_in_profiles():
    assert {name: GPUSetup.from_profile(name) for name in built_in_names()} == {
        "default": DEFAULT,
        "no-spill": NO_SPILL,
        "pool": DEFAULT | RMMPool(0.8),
        "ucx": DEFAULT | RMMPool(0.5) | UCXConfig(),
        "deep-learning": DEFAULT
        | GPUSetup(
            DeviceAssignment(hide_peers=True),
            CPUAffinity(set_threads=True),
            MemoryShare(),
        ),
        "cpu": GPUSetup(DeviceAssignment([]), ResourceTags(), SpillPolicy()),
        "scheduler": GPUSetup(),
    }
    assert GPUSetup.from_profile("No_Spill") == NO_SPILL


def test_own_profiles_extend_others_and_may_take_a_built_in_name():
    own = {
        "pool": {"extends": "pool", "rmm-pool": {"maximum": 0.9}},
        "Big_Job": {"extends": "pool", "spill_policy": False},
    }
    expected = NO_SPILL | RMMPool(0.8, 0.9)
    with dask.config.set({"gpusetup.profiles": own}):
        assert GPUSetup.from_profile("big-job") == expected
        assert setup_from_flags(["--gpu-profile", "big_job"]) == expected
        with pytest.raises(ConfigError, match="Did you mean 'big-job'"):
            GPUSetup.from_profile("bigjob")


def test_a_file_extends_one_beside_it(load, tmp_path):
    (tmp_path / "site").mkdir()
    load("extends: no-spill\nrmm-pool: {size: 0.5, maximum: 0.9}", "site/base.yaml")
    found = load("extends: base.yaml\nrmm-pool: {size: 0.25}", "site/job.yaml")
    assert found == NO_SPILL | RMMPool(0.25, 0.9)


def test_yaml_text_is_a_profile_too():
    for text in ("{rmm-pool: {size: 0.5}}", "rmm-pool:\n  size: 50%"):
        assert setup_from_flags(["--gpu-profile", text]) == DEFAULT | RMMPool(0.5)


def _draw(rng):
    """A set-up, and settings for it whose values are ways to write them in YAML."""
    gigabytes, workers = rng.randint(1, 80), rng.randint(1, 8)
    percent, hidden = rng.randint(1, 100), rng.random() < 0.5
    devices = rng.sample(range(8), rng.randint(1, 4))
    listed = ",".join(map(str, devices))
    yes, no = ["yes", "Yes", "true", "TRUE", "on", "'yes'"], ["no", "False", "OFF"]
    sizes = [f"{gigabytes}{unit}" for unit in ("GB", " GB", "gb", " G", "e9", "000MB")]
    settings = {
        "rmm-pool": {"size": sizes, "kind": ["arena", "Arena", '"ARENA"']},
        "device-assignment": {
            "workers-per-gpu": [workers, f"'{workers}'"],
            "hide-peers": yes if hidden else no,
            "devices": [devices, listed, f'"{listed}"', listed.replace(",", ", ")],
        },
        "spill-policy": {
            "device-limit": [f"{percent}%", f"{percent} %", percent / 100]
        },
        "pre-import": {"modules": ["[json, csv]", "json,csv", "json, csv"]},
        "cpu-affinity": no,
    }
    setup = DEFAULT.without(CPUAffinity) | GPUSetup(
        RMMPool(gigabytes * 10**9, kind="arena"),
        DeviceAssignment(devices, workers, hide_peers=hidden),
        SpillPolicy(percent / 100),
        PreImport(["json", "csv"]),
    )
    return setup, settings


def _lines(rng, settings, step):
    for key, value in rng.sample(list(settings.items()), len(settings)):
        case = rng.choice([str.lower, str.upper, str.title])
        written = case(key.replace("-", rng.choice("-_")))
        tail = rng.choice(["", "", "  ", " # a note: café"])
        if isinstance(value, dict):
            yield f"{written}:{tail}"
            yield from (step + line for line in _lines(rng, value, step))
        else:
            yield f"{written}: {rng.choice(value)}{tail}"


def _as_a_person_saves_it(rng, settings):
    if rng.random() < 0.5:
        settings = {"gpusetup": settings}
    lines = [
        rng.choice(["", "---", "# GPUs"]),
        *_lines(rng, settings, " " * rng.randint(1, 4)),
    ]
    text = rng.choice(["\n", "\r\n", "\n\n"]).join(lines) + rng.choice(["", "\n"])
    return text.encode(rng.choice(["utf-8", "utf-8-sig", "utf-16"]))


@pytest.mark.parametrize("seed", SEEDS)
def test_any_spelling_means_the_same(seed, load):
    rng = random.Random(seed)
    for _ in range(15):
        setup, settings = _draw(rng)
        content = _as_a_person_saves_it(rng, settings)
        assert load(content) == setup, content
        assert load(yaml.safe_dump(setup.to_config())) == setup


@pytest.mark.parametrize("seed", SEEDS)
def test_a_damaged_file_is_read_or_refused_by_name(seed, load):
    rng = random.Random(seed)
    junk = [b"", b"\t", b":", b"&a ", b"*a", b"!!", b"!!set ", b"[", b"{", b"? ", b"- "]
    junk += [b"\0", b"\xff", b"\n", b"<<: ", b"~", b"=", b"1e999", b".nan", b"%", b"'"]
    refused = 0
    for _ in range(60):
        content = bytearray(_as_a_person_saves_it(rng, _draw(rng)[1]))
        for _ in range(rng.randint(1, 3)):
            start = rng.randrange(len(content))
            content[start : start + rng.choice([0, 1, 8])] = rng.choice(junk)
        try:
            load(bytes(content))
        except ConfigError as error:
            refused += 1
            assert "profile.yaml" in str(error), content  # noqa: PT017
    assert refused


@pytest.mark.parametrize("seed", SEEDS)
def test_the_nearest_profile_in_a_chain_wins_key_by_key(seed):
    rng = random.Random(seed)
    choices = {"size": [0.1, 0.2], "maximum": [0.8, 0.9], "statistics": [True, False]}
    own, arguments, below = {}, None, "default"
    for number in range(rng.randint(1, 12)):
        keys = rng.sample(sorted(choices), rng.randint(0, 3))
        section = {key: rng.choice(choices[key]) for key in keys} or False
        arguments = (arguments or {}) | section if section else None
        own[f"p{number}"] = {"extends": below, "rmm-pool": section}
        below = f"p{number}"
    with dask.config.set({"gpusetup.profiles": own}):
        found = GPUSetup.from_profile(below).get(RMMPool)
    assert found == (arguments and RMMPool(**arguments))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("rmm-pool:\n  size: 1,5GB", r"rmm-pool\.size in .*has a comma"),
        ("rmm-pool:\n  size: 1GB\n  size: 2GB", "line 3: the key 'size' is repeated"),
        ("rmm-pool: true\nRMM_Pool: false", "'RMM_Pool' repeats the key 'rmm-pool'"),
        ("rmm-pool:\n\tsize: 1GB", "line 2.*a tab"),
        ("rmm-pool:\n  sise: 1GB", "'rmm-pool.sise'. Did you mean 'size'"),
        ("rmm-pool:\nsize: 1GB", "line 1: the key 'rmm-pool' has no value"),
        ("spill-policy:\n  device-limit:", "line 2: the key 'device-limit' has no val"),
        ("rmm-pool:\n\xa0\xa0size: 1GB", "non-breaking spaces"),
        ("gpusetup: {profiles: {big: {rmm-pool: yes}}}", "'profile: big' beside"),
        ("rmm-pool:\n  size:8GB", "rmm-pool is 'size:8GB'"),
        ("rmm-pool:\xa0true\ncpu-affinity: no", "non-breaking spaces"),
        ("```yaml\nrmm-pool: true\n```", "Remove the lines of backticks"),
        ("# nothing\n", "is empty"),
        ("- rmm-pool", "must be lines of 'key: value'"),
        ("gpusetup: {}\ndistributed: {}", "keys beside 'gpusetup'"),
        ("extends: profile.yaml", "in a circle"),
        ("extends: poool", "Did you mean 'pool'"),
        ("extends: gone.yaml", "cannot be read"),
        ("extends: pool\nprofile: cpu", "Keep one"),
        ("a: !!python/name:os.getcwd", "line 1"),
        ("rmm-pool: {size: !!int x}", "line 1"),
        ("rmm-pool: {managed: !!bool x}", "line 1"),
        ("rmm-pool: true\n---\nrmm-pool: false", "line 2.*another document"),
        ("ucx-config: {rdmacm: yes}", "RDMACM needs InfiniBand"),
        ("ucx-config: {nvlink: yes}\nrmm-pool: {managed: yes}", "contradicts"),
        (b"# caf\xe9\nrmm-pool: true", "Save it as UTF-8"),
    ],
)
def test_a_fault_is_told_with_its_file(load, content, message):
    with pytest.raises(ConfigError, match=message) as caught:
        load(content)
    assert "profile.yaml" in str(caught.value)


def test_numbers_that_yaml_would_misread(load):
    found = load("device-assignment: {workers-per-gpu: 010}").get(DeviceAssignment)
    assert found.workers_per_gpu == 10
    with pytest.raises(ConfigError, match="'1:3'"):
        load("device-assignment:\n  devices: 1:3")


def test_null_is_still_a_value(load):
    assert load("spill-policy: {device-limit: null}") == DEFAULT | SpillPolicy(None)


def test_a_claims_directory_that_would_be_passed_over_is_refused():
    with dask.config.set({"gpusetup.claims_directory": "claims"}):
        assert GPUSetup.from_config() == DEFAULT
    with (
        dask.config.set({"GPUSetup": {"Claims_Directory": "claims"}}),
        pytest.raises(ConfigError, match=r"Write it as 'gpusetup\.claims-directory'"),
    ):
        GPUSetup.from_config()


def test_the_limit_on_size(load):
    assert load("{} ".ljust(MOST_BYTES, "#")) == DEFAULT
    with pytest.raises(ConfigError, match=f"larger than {MOST_BYTES} bytes"):
        load("#" * (MOST_BYTES + 1))
    with pytest.raises(ConfigError, match="larger than"):
        GPUSetup.from_profile("/dev/zero")


def test_the_limit_on_nesting(load):
    def nested(depth):
        lists = "[" * (depth - 2) + "]" * (depth - 2)
        return f"profile: default\nprofiles: {{unused: {lists}}}"

    assert load(nested(MOST_DEPTH)) == DEFAULT
    for depth in (MOST_DEPTH + 1, 30_000):
        with pytest.raises(ConfigError, match=f"deeper than {MOST_DEPTH} levels"):
            load(nested(depth))


def test_the_limit_on_aliases(load):
    shared = "profiles: {a: &a {size: 0.5}}\nrmm-pool: {<<: *a, maximum: 0.9}"
    assert load(shared) == DEFAULT | RMMPool(0.5, 0.9)
    tenfold = [f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 10)}]" for n in range(1, 18)]
    with pytest.raises(ConfigError, match=f"more than {MOST_VALUES} values"):
        load("\n".join(["a0: &a0 x", *tenfold]))
    with pytest.raises(ConfigError, match="contains itself"):
        load("rmm-pool: &a {size: *a}")
    # An alias is as deep as what it stands for.
    stacked = [f"a{n}: &a{n} [[[[[*a{n - 1}]]]]]" for n in range(1, 60)]
    with pytest.raises(ConfigError, match="deeper than"):
        load("\n".join(["a0: &a0 x", *stacked]))


def test_the_limit_on_chains():
    own = {f"p{n}": {"extends": f"p{n - 1}" if n > 1 else False} for n in range(1, 99)}
    with dask.config.set({"gpusetup.profiles": own}):
        assert GPUSetup.from_profile(f"p{LONGEST_CHAIN}") == GPUSetup()
        with pytest.raises(ConfigError, match=f"{LONGEST_CHAIN} deep"):
            GPUSetup.from_profile(f"p{LONGEST_CHAIN + 1}")


@pytest.mark.parametrize("name", ["", "~nobody-at-all/p.yaml", "a\0b.yaml", "x" * 5000])
def test_odd_names_are_refused(name):
    with pytest.raises(ConfigError):
        GPUSetup.from_profile(name)
