"""Records a model's step, compiles it, checks it against the stock one, and keeps it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opgraft.common.garbage import uncollected
from opgraft.common.messages import counted, say_on_a_terminal
from opgraft.hosts.fx import internals
from opgraft.hosts.fx.recording import CannotRecord, Recorder, Recording, last_line
from opgraft.hosts.fx.subgraphs import DynamicSizes
from opgraft.integrations.torch_compile.backend import keep_report
from opgraft.integrations.torch_compile.recordings import Compiler, Program, Sizes
from opgraft.integrations.transformers.inputs import StepInputs
from opgraft.integrations.transformers.model_state import ModelState, shallow_copy
from opgraft.integrations.transformers.rope import freeze_ropes
from opgraft.integrations.transformers.stock import StockDecoder
from opgraft.pipeline.options import Options

_TYPICAL_SIZE = 1024
"""Kernels are planned for it whatever the first prompt is, since they serve all lengths."""
_MOST_KEPT = 32
_TO_RAISE = ". Pass strict=True to raise instead"
HIDDEN = 1e4
"""Some models rule tokens out with the lowest number."""
_FP32_ERROR, _NARROW_ERROR = 0.02, 0.3
"""Far above rounding, TF32's included. The trial is for a step that computes something else."""


@dataclass(eq=False)
class Step:
    """It holds none of the model's tensors, only their places in a `ModelState`."""

    program: Program
    buffers: Mapping[int, int]
    weights: Mapping[int, int]
    constants: Mapping[int, Tensor]
    """Those that it read from elsewhere, such as a global table."""

    def bound(self, sizes: Sizes, buffers: list[Tensor], state: ModelState) -> Callable[[], Tensor]:
        inputs = {number: buffers[index] for number, index in self.buffers.items()}
        inputs |= {number: state.tensors[index] for number, index in self.weights.items()}
        run, device = self.program.bound(sizes, inputs | dict(self.constants)), buffers[0].device
        if not torch.is_autocast_enabled(device.type):
            return run
        return torch.autocast(device.type, enabled=False)(run)  # type: ignore[no-any-return]

    def tensors_read(self, state: ModelState) -> list[Tensor]:
        return [*map(state.tensors.__getitem__, self.weights.values()), *self.constants.values()]


class Steps:
    """One model's, for each state of it and each kind of input."""

    def __init__(self, options: Options, notes: list[str]) -> None:
        """`notes` go into each report."""
        self.compiler, self._notes = Compiler(options), notes
        self._known: dict[object, list[Step] | str] = {}
        """A text says why there is none."""

    def find(self, state: ModelState, inputs: StepInputs, sizes: Sizes) -> Step | None:
        known = self._known.get((state.signature, inputs.signature), [])
        if isinstance(known, str):
            raise CannotRecord(known)
        return next((step for step in known if step.program.holds_at(sizes)), None)

    def add(
        self,
        stock: StockDecoder,
        state: ModelState,
        inputs: StepInputs,
        sizes: Sizes,
        ready: Callable[[Step], Callable[[], Tensor]],
        trials: int,
    ) -> Step:
        """`ready` loads the buffers for a step, which may then be taken `trials` times."""
        key = state.signature, inputs.signature
        with internals.compile_lock, uncollected():
            if step := self.find(state, inputs, sizes):  # Another thread was first.
                return step
            if len(self._known) >= _MOST_KEPT:
                del self._known[next(iter(self._known))]
            with self._giving_up(key):
                step, is_new = self._build(stock, state, inputs, sizes)
            expected = _logits_in_stock(stock, trials)  # A fault here is this call's alone.
            with self._giving_up(key):
                _check_against(expected, ready(step), stock.model)
            if is_new:
                keep_report(report := step.program.report())
                report.notes.extend(self._notes)
            self._known[key] = [*self._known.get(key, []), step]
            return step

    @contextlib.contextmanager
    def _giving_up(self, key: object) -> Iterator[None]:
        """After a failure, no later call tries again."""
        try:
            yield
        except torch.OutOfMemoryError:
            raise
        except CannotRecord as refusal:
            self._known[key] = str(refusal)
            raise
        except Exception as error:
            if not self.compiler.options.strict:
                self._known[key] = failure(error)
            raise

    def _build(
        self, stock: StockDecoder, state: ModelState, inputs: StepInputs, sizes: Sizes
    ) -> tuple[Step, bool]:
        """And whether any of it had to be compiled."""
        typical = {name: _TYPICAL_SIZE if size > 1 else size for name, size in sizes.items()}
        if not (recording := _record(stock, inputs, typical)).holds_at(sizes):
            recording = _record(stock, inputs, sizes)
        if is_new := self.compiler.lacks(recording, sizes):
            batch = counted(int(inputs.buffers[0].shape[0]), "row")
            notice = f"compiling the decode step of {type(stock.model).__name__} for {batch}"
            say_on_a_terminal(f"{notice}. Later calls reuse it.")
        with torch.autocast(inputs.device.type, enabled=False):  # Its casts are recorded.
            program = self.compiler.program(recording, sizes, typical)
        places = {id(tensor): index for index, tensor in enumerate(state.tensors)}
        weights = {n: places[id(t)] for n, t in recording.captured.items() if id(t) in places}
        constants = {n: t for n, t in recording.captured.items() if n not in weights}
        return Step(program, recording.inputs, weights, constants), is_new


def failure(error: Exception) -> str:
    words = str(error).strip().partition("\n")[0].rstrip(".")
    return f"its step failed at {last_line(error)} with {type(error).__name__}: {words}{_TO_RAISE}"


def _record(stock: StockDecoder, inputs: StepInputs, hints: Sizes) -> Recording:
    model, recorder = shallow_copy(stock.model), Recorder(DynamicSizes(hints))
    freeze_ropes(model)
    recorder.follow(model)
    fakes = [recorder.input(b.shape, b.dtype, inputs.device) for b in inputs.buffers]
    before = ModelState(model)
    recording = recorder.record(partial(inputs.forward, model, fakes))
    after = ModelState(model)
    is_same = [*map(id, before.tensors)] == [*map(id, after.tensors)]
    if not is_same or before.signature != after.signature:
        raise CannotRecord("the model changes its own attributes in each step")
    for buffer in (inputs.buffers[index] for index in recording.inputs.values()):
        if buffer.data is None:
            raise CannotRecord(f"each step reads the argument {buffer.name}")
    for tensor in recording.captured.values():
        if tensor.device != inputs.device:
            raise CannotRecord(f"the model has tensors on {tensor.device} and on {inputs.device}")
    return recording


def _logits_in_stock(stock: StockDecoder, count: int) -> list[Tensor]:
    """Of its next steps, all on its last token. It stays where it is."""
    fork, logits = stock.fork(), []
    for _ in range(count):
        logits.append(fork.step().float())
        fork.append(fork.ids[:, -1:])
    return logits


def allowed_error(model: Any) -> float:
    """In its logits, over their deviation."""
    is_narrow = model.dtype.itemsize < 4 or torch.is_autocast_enabled(model.device.type)
    return _NARROW_ERROR if is_narrow else _FP32_ERROR


def _check_against(expected: list[Tensor], step: Callable[[], Tensor], model: Any) -> None:
    """A second step shows a state or a position that the first did not move on."""
    for theirs in expected:
        allowed = theirs.abs() < HIDDEN
        difference = torch.where(allowed, step()[: len(theirs), -1] - theirs, 0).norm()
        # A large offset that all tokens share would hide any difference.
        theirs = torch.where(allowed, theirs, torch.nan)
        spread = (theirs - theirs.nanmean(-1, keepdim=True)).nan_to_num().norm()
        if not difference <= allowed_error(model) * spread:
            off = f"{difference / spread:.0%}"
            raise CannotRecord(f"on a cache of fixed size, the model's logits are off by {off}")
