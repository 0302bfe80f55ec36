import ctypes
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from grafting import run_compiled

from opgraft.runtime.cpp_build import BuildError, build_library

SOURCE = 'extern "C" __attribute__((visibility("default"))) int answer() { return 42; }'


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("OPGRAFT_CACHE_DIR", str(tmp_path / "a cache"))
    return tmp_path / "a cache"


def test_a_library_is_built_once_for_each_source(cache):
    with ThreadPoolExecutor(4) as pool:
        (library,) = set(pool.map(lambda _: build_library(SOURCE, ()), range(4)))
    built_at = library.stat().st_mtime_ns
    assert library.is_relative_to(cache)
    assert build_library(SOURCE, ()).stat().st_mtime_ns == built_at
    assert ctypes.CDLL(str(library)).answer() == 42
    assert ctypes.CDLL(str(build_library(SOURCE.replace("42", "43"), ()))).answer() == 43


def test_a_failed_build_shows_the_compilers_words_and_leaves_no_library(cache):
    with pytest.raises(BuildError, match="no such thing"):
        build_library("#error no such thing", ())
    assert not list(cache.rglob("*.so"))


def test_without_a_compiler_the_backend_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match=r"apt install g\+\+"):
        run_compiled(torch.nn.Linear(8, 8), torch.ones(1, 8))


def test_a_wrong_cxx_is_named(monkeypatch):
    monkeypatch.setenv("CXX", "g++-99")
    with pytest.raises(BuildError, match=r"CXX is 'g\+\+-99'"):
        build_library(SOURCE, ())
