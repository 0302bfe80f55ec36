"""Compiles generated C++ into a shared library, once for each source, compiler and CPU."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import shlex
import shutil
import subprocess
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import filelock
import platformdirs

from opgraft.common.staging import staging_for, write_files
from opgraft.kernels.cpu.instance import HEADERS

_FLAGS = (
    *("-std=c++17", "-O3", "-ffp-contract=fast", "-fno-math-errno", "-fPIC"),
    # GCC 12 may give a loop's address a base of 0, take that for a null pointer, and drop the call.
    "-fno-delete-null-pointer-checks",
)
_FEATURE_FLAGS = {
    "avx2": "-mavx2",
    "fma": "-mfma",
    "f16c": "-mf16c",
    "avx512f": "-mavx512f",
    "avx512bw": "-mavx512bw",
    "avx512vl": "-mavx512vl",
    "avx512_bf16": "-mavx512bf16",
    "avx512_vnni": "-mavx512vnni",
}
_ARM_FEATURES = ("asimd", "asimdhp", "asimddp", "neon", "sve", "sve2")
_HOW_TO_INSTALL = (
    "Install g++ or clang++ (Debian and Ubuntu: `apt install g++`; Fedora: `dnf install gcc-c++`; "
    "macOS: `xcode-select --install`), or set CXX to the path of one."
)


class BuildError(RuntimeError):
    """A CPU kernel could not be compiled."""


def cache_folder() -> Path:
    return Path(os.environ.get("OPGRAFT_CACHE_DIR") or platformdirs.user_cache_path("opgraft"))


@contextlib.contextmanager
def writing_to_cache() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BuildError(
            f"opgraft cannot write to its cache, {cache_folder()}: {error.strerror or error}. "
            "Set OPGRAFT_CACHE_DIR to a folder that it may write to"
        ) from None


def find_compiler() -> str:
    chosen = os.environ.get("CXX")
    names = [chosen] if chosen else ["g++", "clang++", "c++"]
    if path := next(filter(None, map(shutil.which, names)), None):
        return path
    cause = f"CXX is {chosen!r}, which is not a program" if chosen else "none is on PATH"
    raise BuildError(f"opgraft's CPU kernels need a C++17 compiler, and {cause}. {_HOW_TO_INSTALL}")


def require_compiler_for(features: Collection[str], target: str) -> None:
    """Raises unless the compiler builds for the architecture that has these instruction sets."""
    if not can_build_for(features):
        compiler, (name, _) = find_compiler(), _architecture(features)
        raise BuildError(
            f"{target} is an {name} CPU, and {compiler} builds for {_machine(compiler)}. Build on "
            f"such a machine, or set CXX to a cross-compiler such as {name}-linux-gnu-g++"
        )


def can_build_for(features: Collection[str]) -> bool:
    names = _architecture(features)
    return not names or _machine(find_compiler()).startswith(names)


def _architecture(features: Collection[str]) -> tuple[str, ...]:
    """The names that compilers have for it. Any will do for a generic CPU."""
    if any(feature in features for feature in _ARM_FEATURES):
        return "aarch64", "arm64"
    return ("x86_64", "amd64") if used_features(features) else ()


def used_features(features: Collection[str]) -> list[str]:
    """The instruction sets among `features` that kernels are compiled for."""
    return [feature for feature in _FEATURE_FLAGS if feature in features]


def build_library(source: str, features: Collection[str], objects: Sequence[Path] = ()) -> Path:
    """The library for `source`, using the instruction sets among `features`."""
    return _build(source, features, ["-shared", *map(str, objects)], ".so")


def build_object(source: str, features: Collection[str]) -> Path:
    return _build(source, features, ["-c"], ".o")


def _build(source: str, features: Collection[str], arguments: list[str], suffix: str) -> Path:
    compiler = find_compiler()
    flags = [*_FLAGS, *(_FEATURE_FLAGS[feature] for feature in used_features(features))]
    if features:  # Only onnxruntime's glue, which is built for any CPU, throws.
        flags.append("-fno-exceptions")
    key = hashlib.sha256(repr((_toolchain(compiler), flags, arguments, source)).encode())
    written = cache_folder() / "cpu" / f"{key.hexdigest()[:32]}.cpp"
    built = written.with_suffix(suffix)
    if _is_whole(built):
        return built

    # Hidden symbols keep one library's instances of a template from serving another's.
    flags += ["-fvisibility=hidden", f"-I{HEADERS}"]
    if "avx2" in features and not suffix.endswith(".gch"):
        flags += _precompiled_intrinsics(features)
    with writing_to_cache():
        built.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(built.with_suffix(".lock")):
            if not _is_whole(built):
                _compile([compiler, *flags, *arguments], source, written, built)
    return built


def _compile(command: list[str], source: str, written: Path, built: Path) -> None:
    write_files({written: source.encode()}, {})
    with staging_for(built, {}) as staging:
        result, checksum = staging.folder / "result", staging.folder / "checksum"
        _run([*command, str(written), f"-o{result}"])
        checksum.write_bytes(_checksum(result))
        staging.publish({checksum: built.with_suffix(".sha256"), result: built})


def _precompiled_intrinsics(features: Collection[str]) -> list[str]:
    """Parsing them is half of a kernel's build."""
    built = _build("#include <immintrin.h>", features, ["-c", "-xc++-header"], ".cpp.gch")
    # Only GCC finds it by a bare name. Clang would, by a path, and fail once a file's date changes.
    return [f"-I{built.parent}", "-include", built.stem]


def _is_whole(built: Path) -> bool:
    """A damaged library may crash the loader, or load and give wrong numbers."""
    try:
        return built.with_suffix(".sha256").read_bytes() == _checksum(built)
    except OSError:
        return False


def _checksum(file: Path) -> bytes:
    return hashlib.sha256(file.read_bytes()).hexdigest().encode()


@functools.cache
def _toolchain(compiler: str) -> tuple[str, ...]:
    headers = (header.read_text() for header in sorted(HEADERS.glob("*.h")))
    return (_run([compiler, "--version"]), _machine(compiler), *headers)


@functools.cache
def _machine(compiler: str) -> str:
    return _run([compiler, "-dumpmachine"]).strip()


def _run(command: list[str]) -> str:
    finished = subprocess.run(command, capture_output=True, text=True, check=False)
    if finished.returncode:
        cause = finished.stderr or f"exit status {finished.returncode}. CXX chooses the compiler."
        raise BuildError(f"`{shlex.join(command)}` failed:\n{cause}")
    return finished.stdout
