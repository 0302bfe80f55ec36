"""Builds objects in processes of their own, so that slow compiles run side by side."""

from __future__ import annotations

import contextlib
import fcntl
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor, wait
from pathlib import Path
from typing import IO, Any

import torch
import torch._inductor.config
from torch._inductor.runtime.benchmarking import benchmarker

METHOD = (
    "Worker processes compile and check side by side, with two cores each at least, and a lock "
    "lets only one of them run Inductor's autotune timings at a time. Nothing is timed until all "
    "are idle, and then only one runs at a time."
)
SECONDS_TO_ANSWER, SECONDS_TO_EXIT = 120, 15


class _DeviceLock:
    file: IO[str]
    mode = fcntl.LOCK_UN

    @contextlib.contextmanager
    def held(self, mode: int) -> Iterator[None]:
        """`flock` lets go before it changes a lock, so two that do cannot wait for each other."""
        before, self.mode = self.mode, mode
        fcntl.flock(self.file, mode)
        try:
            yield
        finally:
            fcntl.flock(self.file, before)
            self.mode = before


_held: dict[int, Any] = {}
_lock = _DeviceLock()


def using_device() -> contextlib.AbstractContextManager[None]:
    """Around a worker's own heavy work. No other's autotuner takes a timing meanwhile."""
    return _lock.held(fcntl.LOCK_SH)


class Remote:
    """An object in a worker. Each call raises whatever its factory raised."""

    def __init__(self, worker: ProcessPoolExecutor, factory: Callable[[], Any]) -> None:
        self._worker, self.built = worker, worker.submit(_build, id(self), factory)

    def start(self, method: str, *arguments: Any) -> Future[Any]:
        if not self.built.done():
            raise TimeoutError("it was still compiling: see --patience")
        self.built.result()
        return self._worker.submit(_call, id(self), method, *arguments)

    def call(self, method: str, *arguments: Any) -> Any:
        return self.start(method, *arguments).result(SECONDS_TO_ANSWER)


@contextlib.contextmanager
def built(
    factories: Sequence[Callable[[], Any]],
    patience: float,
    processes: int | None = None,
    compile_threads: int | None = None,
    cold: bool = False,
) -> Iterator[list[Remote]]:
    """Waits until all are built or have failed. By default each has a process to itself.

    `cold` builds one after the other, each with empty caches.
    """
    context, others = multiprocessing.get_context("spawn"), multiprocessing.active_children()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        settings = (Path(folder, "autotune.lock"), compile_threads, cold)
        count = min(processes or len(factories), len(factories))
        workers = [ProcessPoolExecutor(1, context, _set_up, settings) for _ in range(count)]
        try:
            start = time.perf_counter()
            wait([worker.submit(int) for worker in workers])  # All have done their imports.
            remotes = []
            for index, factory in enumerate(factories):
                remotes.append(Remote(workers[index % count], factory))
                wait([remotes[-1].built], patience if cold else 0)
            late = wait([remote.built for remote in remotes], patience).not_done
            for worker in {remote._worker for remote in remotes if remote.built in late}:
                # It would disturb the others' timings.
                for process in list(worker._processes.values()):
                    process.kill()
            spent = time.perf_counter() - start
            print(
                f"Built {len(remotes) - len(late)} of {len(remotes)} in {spent:.0f} s", flush=True
            )
            yield remotes
        finally:
            for worker in workers:
                worker.shutdown(wait=False, cancel_futures=True)
            deadline = time.monotonic() + SECONDS_TO_EXIT
            for process in set(multiprocessing.active_children()) - set(others):
                process.join(max(deadline - time.monotonic(), 0))
                process.kill()


def keep_caches_in(folder: Path) -> None:
    for owner in ("TORCHINDUCTOR", "TRITON", "OPGRAFT"):
        os.environ[f"{owner}_CACHE_DIR"] = str(folder / owner)


def _set_up(lock_path: Path, compile_threads: int | None, cold: bool) -> None:
    torch.set_grad_enabled(False)
    if cold:
        keep_caches_in(Path(tempfile.mkdtemp(dir=lock_path.parent)))
    if compile_threads:
        torch._inductor.config.compile_threads = compile_threads
    _lock.file, unlocked = lock_path.open("w"), benchmarker.benchmark_gpu

    def alone(*arguments: Any, **options: Any) -> Any:
        with _lock.held(fcntl.LOCK_EX):
            return unlocked(*arguments, **options)

    benchmarker.benchmark_gpu = alone


@contextlib.contextmanager
def _plain_errors() -> Iterator[None]:
    """torch's own exceptions hold frames, which cannot be sent to another process."""
    try:
        yield
    except Exception as error:
        raise RuntimeError(f"{type(error).__name__}: {error}") from error


@_plain_errors()
def _build(key: int, factory: Callable[[], Any]) -> None:
    torch.manual_seed(0)
    _held[key] = factory()


@_plain_errors()
def _call(key: int, method: str, *arguments: Any) -> Any:
    return getattr(_held[key], method)(*arguments)
