"""A decode step as one native call. `make sanitize-threads` runs those that leave OpenMP out."""

import contextlib
import copy
import ctypes
import multiprocessing
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch
from attentions import cache_argument, decoder, prefilled
from both_hosts import without_codegen
from descriptors import extending
from emulation import POOLS
from grafting import run_compiled
from replaying import calls_in, native_calls

from opgraft.hosts.fx import internals
from opgraft.runtime import launch, replay
from opgraft.runtime.launchers import cpu

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
LAYER = ["linear", "decode_attention", "linear", "gated_mlp", "linear"]


class Step:
    """Two layers and a head, planned so that even these sizes are many tasks."""

    def __init__(self, folder, batch):
        changes = {"preferences.task_bytes": 256, "limits.cores": 7}
        model, ids = decoder("qwen3", torch.bfloat16), torch.randint(1, 99, (batch, 21))
        cache, mask = prefilled(model, ids)

        def step(ids, mask):
            return model(ids, mask, **cache_argument(model, cache)).logits

        def keep(own, inputs):
            self.run, self.inputs = own.run, copy.deepcopy(inputs)
            return bound(own, inputs)

        bound, target = replay.Replay.binding_for, extending(folder, "x86-avx2", changes)
        with without_codegen(), mock.patch.object(replay.Replay, "binding_for", keep):
            run_compiled(step, ids[:, -1:], mask, target=target)
        assert [call.pattern for call in calls_in(self.run)] == [*LAYER, *LAYER, "linear"]
        self.replay = replay.Replay(self.run).binding_for(self.inputs)
        with threads_of("in_one_piece", 1):
            self.expected = self.outcome(lambda x: self.run.evaluate(x, launch.run_in_place))

    def outcome(self, function):
        """The logits, and the inputs with their caches."""
        inputs = copy.deepcopy(self.inputs)
        return [*function(inputs), *inputs]

    def is_right(self):
        return all(map(torch.equal, self.outcome(self.replay), self.expected))


@pytest.fixture(scope="module")
def steps(tmp_path_factory):
    made = {}

    def step(batch=1):
        if batch not in made:
            made[batch] = Step(tmp_path_factory.mktemp("target"), batch)
        return made[batch]

    return step


@contextlib.contextmanager
def threads_of(pool, count):
    address = ctypes.cast(getattr(cpu.load(POOLS), pool), ctypes.c_void_p).value
    launch.forget()
    with (
        mock.patch.object(internals, "parallel_for_address", lambda: address),
        mock.patch.object(torch, "get_num_threads", lambda: count),
    ):
        yield
    launch.forget()


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize("batch", [1, 19])
def test_torchs_pool_gives_the_bits_of_separate_calls_at_any_size(steps, set_threads, batch):
    step = steps(batch)
    for count in (2, 1, 3, 8 * os.cpu_count(), 2):
        set_threads(count)
        with native_calls() as calls:
            assert all(step.is_right() for _ in range(5))
        assert calls == [[*LAYER, *LAYER, "linear"]] * 5


@pytest.mark.parametrize("batch", [1, 19])
@pytest.mark.parametrize("pool", ["a_thread_each", "backwards_on_one_thread", "in_one_piece"])
def test_a_pool_need_not_run_the_threads_side_by_side(steps, pool, batch):
    step = steps(batch)
    for count in (2, 5, 16):
        with threads_of(pool, count):
            assert all(step.is_right() for _ in range(20))


@pytest.mark.parametrize("pool", ["torchs_pool", "a_thread_each"])
def test_calls_from_several_threads_share_one_binding(steps, pool):
    step = steps()
    own = contextlib.nullcontext() if pool == "torchs_pool" else threads_of(pool, 3)
    with own, ThreadPoolExecutor(4) as callers:
        assert all(callers.map(lambda _: step.is_right(), range(60)))


@on_linux
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_starts_torchs_pool_anew(steps, set_threads):
    step = steps()
    set_threads(3)
    assert step.is_right()
    child = multiprocessing.get_context("fork").Process(
        target=lambda: os._exit(not step.is_right())
    )
    child.start()
    child.join(120)
    child.kill()
    assert child.exitcode == 0 and step.is_right()


def test_an_error_ends_the_run_and_is_raised(steps):
    step = steps()
    inputs = copy.deepcopy(step.inputs)
    named = dict(zip(step.run.inputs, inputs, strict=True))
    positions = [tensor for tensor in inputs if tensor.dtype == torch.int64]
    positions[0].fill_(1000)
    with threads_of("a_thread_each", 4):
        with pytest.raises(RuntimeError, match=r"the attend kernel failed: .* outside the cache"):
            step.replay(inputs)
        assert step.is_right()
    last_keys = calls_in(step.run)[6].reads[-2]
    assert torch.equal(named[last_keys], step.inputs[step.run.inputs.index(last_keys)])


def test_a_pool_that_fails_is_an_error(steps):
    step = steps()
    with threads_of("broken", 2), pytest.raises(RuntimeError, match="the thread pool failed"):
        step.is_right()


def test_a_profile_names_each_kernel_in_torchs_pool(steps):
    step = steps()
    with torch.profiler.profile() as profile:
        assert step.is_right()
    names = [event.name for event in profile.events() if event.name.startswith("opgraft")]
    assert names == [f"opgraft::{pattern}" for pattern in (*LAYER, *LAYER, "linear")]


def as_a_kernel(function, threads):
    """Replays a Python function, which gets the team's `ParallelFor`."""
    body = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)
    kind = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_int64] * 3, body, ctypes.c_void_p)
    share_out, results = ctypes.cast(replay.library().team_parallel_for, kind), []

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)
    def entry(*_):
        results.append(function(lambda count, task: share_out(0, count, 1, body(task), None)))
        return 0

    kernel = replay._Kernel(ctypes.cast(entry, ctypes.c_void_p))
    pool = cpu.load(POOLS).a_thread_each
    assert replay.library().replay(ctypes.addressof(kernel), 1, b"", pool, threads) == 0
    return results[0]


def soon(condition):
    deadline = time.monotonic() + 60
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.01)
    return True


@on_linux
def test_threads_that_wait_go_to_sleep_and_wake_for_the_next_loop():
    replay.library(), cpu.load(POOLS)
    folder = Path("/proc/self/task")
    others = {*folder.iterdir()}

    def are_asleep():
        ours = {*folder.iterdir()} - others - {folder / str(threading.get_native_id())}
        states = [(task / "stat").read_text().rpartition(")")[2].split()[0] for task in ours]
        return len(states) >= 3 and {*states} == {"S"}

    def kernel(share_out):
        started, seen = [], [soon(are_asleep)]

        def task(number, *_):
            started.append(number)
            seen.append(soon(lambda: len(started) == 4))  # So each has a thread to itself.
            if number == 3:
                seen.append(soon(are_asleep))

        share_out(4, task)
        return seen

    assert as_a_kernel(kernel, threads=4) == [True] * 6


def test_a_thread_that_is_held_up_loses_its_share():
    def kernel(share_out):
        done = []

        def task(number, *_):
            if number > 0 or soon(lambda: len(done) == 39):
                done.append(number)

        share_out(40, task)
        return done

    done = as_a_kernel(kernel, threads=2)
    assert sorted(done) == [*range(40)] and done[-1] == 0


def test_a_chain_of_any_length_needs_room_for_two_results():
    sizes = [torch.empty(1000, dtype=torch.uint8, device="meta") for _ in range(30)]
    chain = [replay._Launch("", "", [], None, sizes[n : n + 2]) for n in range(29)]
    offsets, size = replay._lay_out(chain, set())
    assert ([*offsets.values()], size) == ([0, 1024] * 15, 2048)
