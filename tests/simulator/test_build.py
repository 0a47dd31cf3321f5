import ctypes
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from dask_gpusetup.testing import SimulatorUnavailableError, _build

build = _build.libraries.__wrapped__  # without the memory of earlier calls


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "a cache"))


def test_racing_first_uses_compile_once_and_without_warnings(tmp_path, monkeypatch):
    log, compiler = tmp_path / "log", tmp_path / "cc"
    compiler.write_text(f'#!/bin/sh\necho >> "{log}"\nexec cc "$@" -Werror -O0\n')
    compiler.chmod(0o755)
    monkeypatch.setenv("CC", str(compiler))
    with ThreadPoolExecutor(3) as threads:
        (directory,) = set(threads.map(lambda _: build(), range(3)))
    assert directory.is_relative_to(tmp_path)
    assert ctypes.CDLL(str(directory / _build.CONTROL_LIBRARY)).control_create
    assert build() == directory
    assert log.read_text().count("\n") == len(list(directory.glob("lib*.so.*"))) + 1


def test_the_cache_follows_the_source(tmp_path, monkeypatch):
    headers = _build.find_headers()
    before = _build._fingerprint(headers)
    sources = shutil.copytree(_build.SOURCES, tmp_path / "sources")
    monkeypatch.setattr(_build, "SOURCES", sources)
    assert _build._fingerprint(headers) == before
    (sources / "machine.h").write_text("")
    assert _build._fingerprint(headers) != before


@pytest.mark.parametrize(
    ("compiler", "message"),
    [("no-such-cc", "needs a C compiler.*no-such-cc"), ("false", "could not compile")],
)
def test_no_working_compiler(tmp_path, monkeypatch, compiler, message):
    monkeypatch.setenv("CC", compiler)
    with pytest.raises(SimulatorUnavailableError, match=message):
        build()
    assert not list(tmp_path.glob("*/*/*/"))


def test_no_headers(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    with pytest.raises(SimulatorUnavailableError, match="extra `sim"):
        build()


@pytest.mark.parametrize(
    ("bindings", "folder"), [("12.9.1", "cuda_runtime"), ("13.0.1", "cu13")]
)
def test_the_headers_match_the_bindings(tmp_path, monkeypatch, bindings, folder):
    for name in ("cu13", "cuda_runtime", "nvml_dev"):
        include = tmp_path / "nvidia" / name / "include"
        include.mkdir(parents=True)
        for header in (*_build._CUDA_HEADERS, "nvml.h"):
            (include / header).touch()
    (installed := tmp_path / f"cuda_bindings-{bindings}.dist-info").mkdir()
    (installed / "METADATA").write_text(f"Name: cuda-bindings\nVersion: {bindings}\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert _build.find_headers().cuda == tmp_path / f"nvidia/{folder}/include/cuda.h"


def test_no_cache(tmp_path):
    (tmp_path / "a cache").write_text("not a directory")
    with pytest.raises(SimulatorUnavailableError, match="Set XDG_CACHE_HOME"):
        build()
