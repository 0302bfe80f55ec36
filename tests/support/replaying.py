"""Shows the runs that a compiled function replays."""

import contextlib
from unittest import mock

from opgraft.runtime import replay
from opgraft.runtime.runs import Call


@contextlib.contextmanager
def native_calls():
    """For each, the patterns of its kernels."""
    calls, run = [], replay._Binding._run_some

    def watched(self, first, count, bases):
        calls.append([pattern for pattern, _ in self._names[first : first + count]])
        return run(self, first, count, bases)

    with mock.patch.object(replay._Binding, "_run_some", watched):
        yield calls


def calls_in(run):
    return [step for step in run.steps if isinstance(step, Call)]
