import ctypes
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch
from grafting import run_compiled

from opgraft.runtime import cpp_build
from opgraft.runtime.cpp_build import BuildError, build_library
from opgraft.runtime.launchers import cpu
from opgraft.targets.detect_cpu import cpu_features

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


def test_several_processes_fill_the_cache_at_once(cache):
    code = """if True:
        import ctypes, sys
        from opgraft.runtime.cpp_build import build_library
        sources = [sys.argv[1].replace("42", str(answer)) for answer in range(3)]
        print(*(ctypes.CDLL(str(build_library(source, ()))).answer() for source in sources))"""
    command = [sys.executable, "-c", code, SOURCE]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(4)]
    assert [process.communicate()[0] for process in processes] == ["0 1 2\n"] * 4
    assert len(list(cache.rglob("*.so"))) == 3 and not list(cache.rglob("*.tmp"))


DAMAGES = {
    "empty": lambda library: library.write_bytes(b""),
    "truncated": lambda library: library.write_bytes(library.read_bytes()[:5000]),
    "another answer": lambda file: file.write_bytes(file.read_bytes().replace(b"*", b"+")),
    "no checksum": lambda library: library.with_suffix(".sha256").unlink(),
    "a damaged checksum": lambda library: library.with_suffix(".sha256").write_bytes(b"\xff"),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_entry_is_rebuilt(cache, damage):
    library = build_library(SOURCE, ())
    DAMAGES[damage](library)
    damaged = library.stat().st_ino
    assert build_library(SOURCE, ()).stat().st_ino != damaged
    assert ctypes.CDLL(str(library)).answer() == 42


@pytest.mark.skipif("avx2" not in cpu_features(), reason="needs AVX2")
def test_a_damaged_precompiled_header_is_rebuilt(cache):
    build_library(SOURCE, ["avx2"])
    (header,) = cache.rglob("*.gch")
    header.write_bytes(header.read_bytes()[:5000])
    source = "#include <immintrin.h>\n" + SOURCE.replace("42", "_mm256_set1_epi64x(43)[0]")
    assert ctypes.CDLL(str(build_library(source, ["avx2"]))).answer() == 43
    assert header.stat().st_size > 5000


def test_a_failed_build_shows_the_compilers_words_and_leaves_no_library(cache):
    with pytest.raises(BuildError, match="no such thing"):
        build_library("#error no such thing", ())
    assert not list(cache.rglob("*.so"))


def test_without_a_compiler_the_backend_says_what_to_install(monkeypatch):
    monkeypatch.delenv("CXX", raising=False)
    # Not an empty PATH: beside a GPU, torch itself has Triton build a helper first.
    monkeypatch.setattr(cpp_build, "shutil", mock.Mock(which=lambda name: None))
    cpu.load.cache_clear()
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match=r"apt install g\+\+"):
        run_compiled(torch.nn.Linear(8, 8), torch.ones(1, 8))


@pytest.mark.parametrize(
    ("cxx", "cause"), [("g++-99", r"CXX is 'g\+\+-99'"), ("false", "exit status 1. CXX")]
)
def test_a_wrong_cxx_is_named(monkeypatch, cxx, cause):
    monkeypatch.setenv("CXX", cxx)
    with pytest.raises(BuildError, match=cause):
        build_library(SOURCE, ())


def test_a_space_in_torchs_path_is_named(monkeypatch):
    failure = torch._inductor.exc.CppCompileError(["g++"], "/usr/bin/ld: cannot find -ltorch")
    monkeypatch.setattr(
        "opgraft.integrations.torch_compile.backend.compile_fx", mock.Mock(side_effect=failure)
    )
    monkeypatch.setattr(
        "opgraft.integrations.torch_compile.graphs.Path",
        lambda _: Path("/my env/torch/__init__.py"),
    )
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match="a space in it: /my env"):
        torch.compile(torch.sin, backend="opgraft")(torch.ones(4))


def test_compilers_for_two_architectures_share_no_entry(cache, tmp_path, monkeypatch):
    built = set()
    for machine in ("x86_64-linux-gnu", "aarch64-linux-gnu"):
        (compiler := tmp_path / machine).write_text(
            f'#!/bin/sh\n[ "$1" = -dumpmachine ] && echo {machine} || exec c++ "$@"\n'
        )
        compiler.chmod(0o755)
        monkeypatch.setenv("CXX", str(compiler))
        built.add(build_library(SOURCE, ()))
    assert len(built) == 2
