"""Shows the runs that a compiled function replays, or keeps it from replaying."""

import contextlib
from unittest import mock

import torch._inductor.config

from opgraft.integrations.torch_compile import graft_pass, runs
from opgraft.runtime import replay
from opgraft.runtime.runs import Call


@contextlib.contextmanager
def native_calls():
    """For each, the patterns of its kernels."""
    calls, run = [], replay._Binding._run

    def watched(self, first, count, bases):
        calls.append([one.pattern for one in self._launches[first : first + count]])
        return run(self, first, count, bases)

    with mock.patch.object(replay._Binding, "_run", watched):
        yield calls


@contextlib.contextmanager
def separate_calls():
    """As a GPU has them. Inductor's cache would not tell such a graph from the usual one."""
    with (
        mock.patch.object(graft_pass, "merge_runs", lambda *_: runs.Runs()),
        torch._inductor.config.patch(fx_graph_cache=False),
    ):
        yield


def calls_in(run):
    return [step for step in run.steps if isinstance(step, Call)]
