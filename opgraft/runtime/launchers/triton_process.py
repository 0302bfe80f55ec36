"""Calls functions in another Python process, in which Triton interprets or else compiles.

Triton fixes that choice when it is imported, and the user's process may need the other one.
"""

from __future__ import annotations

import atexit
import functools
import os
import pickle
import pkgutil
import signal
import subprocess
import sys
import threading
from typing import Any

from opgraft.common.extras import require

_one_call_at_a_time = threading.Lock()


class Failed(RuntimeError):
    """The function raised anything but a `ValueError`, or the process ended."""


def call(interpret: bool, function: str, *arguments: Any) -> Any:
    """`function` is `module:name`. The process is started on first use, and then kept."""
    request = pickle.dumps((function, arguments))
    with _one_call_at_a_time:
        process = _started(interpret, os.getpid())
        assert process.stdin and process.stdout
        try:
            process.stdin.write(request)
            process.stdin.flush()
            failure, result = pickle.load(process.stdout)
        except BaseException as error:
            # Its answer would be taken for that of the next call.
            _stop(process)
            _started.cache_clear()
            if isinstance(error, EOFError | BrokenPipeError):
                raise Failed(f"Triton's process ended with {process.returncode}") from None
            raise
    if failure:
        raise failure
    return result


@functools.cache
def _started(interpret: bool, _parent: int) -> subprocess.Popen[bytes]:
    require("triton")
    ours = {"TRITON_INTERPRET": str(int(interpret)), "PYTHONPATH": os.pathsep.join(sys.path)}
    process = subprocess.Popen(
        [sys.executable, "-P", "-c", f"from {__name__} import _serve; _serve()"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | ours,
    )
    atexit.register(_stop, process)
    return process


def _stop(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    process.communicate()


def _serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # Whatever a compiler prints must stay out of the answers.
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    while sys.stdin.buffer.peek():  # type: ignore[union-attr]
        function, arguments = pickle.load(sys.stdin.buffer)
        failure: Exception | None = None
        try:
            result = pkgutil.resolve_name(function)(*arguments)
        except ValueError as error:
            failure, result = ValueError(str(error)), None
        except Exception as error:
            failure, result = Failed(f"{type(error).__name__}: {error}"), None
        pickle.dump((failure, result), answers)
        answers.flush()
