"""Compiles generated C++ into a shared library, once for each source, compiler and CPU."""

from __future__ import annotations

import functools
import hashlib
import os
import shlex
import shutil
import subprocess
from collections.abc import Collection
from pathlib import Path

import filelock
import platformdirs

from opgraft.kernels.cpu.instance import HEADERS

_FLAGS = ("-std=c++17", "-O3", "-ffp-contract=fast", "-fno-math-errno", "-shared", "-fPIC")
_FEATURE_FLAGS = {
    "avx2": "-mavx2",
    "fma": "-mfma",
    "f16c": "-mf16c",
    "avx512f": "-mavx512f",
    "avx512bw": "-mavx512bw",
    "avx512vl": "-mavx512vl",
    "avx512_bf16": "-mavx512bf16",
}
_HOW_TO_INSTALL = (
    "Install g++ or clang++ (Debian and Ubuntu: `apt install g++`; Fedora: `dnf install gcc-c++`; "
    "macOS: `xcode-select --install`), or set CXX to the path of one."
)


class BuildError(RuntimeError):
    """A CPU kernel could not be compiled."""


def cache_folder() -> Path:
    return Path(os.environ.get("OPGRAFT_CACHE_DIR") or platformdirs.user_cache_path("opgraft"))


def find_compiler() -> str:
    chosen = os.environ.get("CXX")
    names = [chosen] if chosen else ["g++", "clang++", "c++"]
    if path := next(filter(None, map(shutil.which, names)), None):
        return path
    cause = f"CXX is {chosen!r}, which is not a program" if chosen else "none is on PATH"
    raise BuildError(f"opgraft's CPU kernels need a C++17 compiler, and {cause}. {_HOW_TO_INSTALL}")


def build_library(source: str, features: Collection[str]) -> Path:
    """The library for `source`, using the instruction sets among `features`."""
    compiler = find_compiler()
    flags = [*_FLAGS, *(flag for feature, flag in _FEATURE_FLAGS.items() if feature in features)]
    key = hashlib.sha256(repr((_toolchain(compiler), flags, source)).encode()).hexdigest()[:32]
    library = cache_folder() / "cpu" / f"{key}.so"
    if library.exists():
        return library

    library.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(library.with_suffix(".lock")):
        if not library.exists():
            source_file, unfinished = library.with_suffix(".cpp"), library.with_suffix(".tmp")
            source_file.write_text(source)
            # Hidden symbols keep one library's instances of a template from serving another's.
            hidden = "-fvisibility=hidden"
            _run([compiler, *flags, hidden, f"-I{HEADERS}", str(source_file), f"-o{unfinished}"])
            unfinished.replace(library)
    return library


@functools.cache
def _toolchain(compiler: str) -> tuple[str, ...]:
    headers = (header.read_text() for header in sorted(HEADERS.glob("*.h")))
    return (_run([compiler, "--version"]), *headers)


def _run(command: list[str]) -> str:
    finished = subprocess.run(command, capture_output=True, text=True, check=False)
    if finished.returncode:
        raise BuildError(f"`{shlex.join(command)}` failed:\n{finished.stderr}")
    return finished.stdout
