"""Records one call of a model on fake tensors, as a list of graphs in which equal layers are equal.

Dynamo would trace, and Inductor compile, every layer. Recording only notes the ATen calls and cuts
them at the layers' borders, so that a deep model compiles as quickly as one of its layers.
"""

from __future__ import annotations

import contextlib
import inspect
import itertools
import os
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from opgraft.hosts.fx import internals
from opgraft.hosts.fx.internals import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    TorchDispatchMode,
    in_kernel_invocation_manager,
    is_traceable_wrapper_subclass_type,
    schema_of,
)
from opgraft.hosts.fx.locations import OPGRAFT_FOLDER, TORCH_FOLDER
from opgraft.hosts.fx.subgraphs import Call, DynamicSizes, Layout, Ref, Subgraph, frozen

aten = torch.ops.aten
_LONGEST_LITERAL = 16
_NOT_THE_MODEL = tuple(f"{folder}{os.sep}" for folder in (TORCH_FOLDER, OPGRAFT_FOLDER))


class CannotRecord(Exception):
    """The message says why, to the user."""


class Stage(NamedTuple):
    """A subgraph at its place in a recording, whose values are numbered."""

    subgraph: Subgraph
    paths: tuple[str, ...]
    """Of the module that made each of its calls."""
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


class Recording(NamedTuple):
    stages: list[Stage]
    inputs: dict[int, int]
    """For each value that `Recorder.input` made and the call needs, which one it was."""
    captured: dict[int, Tensor]
    """The real tensors that the call read, such as weights."""
    result: int
    holds_at: Callable[[Mapping[str, int]], bool]
    """Whether Python would have taken the same branches at these dynamic sizes."""


@dataclass(eq=False)
class _Value:
    number: int
    layout: Layout
    offset: object
    producer: _Called | None = None

    @property
    def base(self) -> _Value:
        return self.producer.reads[0].base if self.producer and self.producer.is_view else self


@dataclass(eq=False)
class _Called:
    call: Call
    """Its references are to `reads`."""
    reads: list[_Value]
    stage: int
    path: str
    has_effect: bool
    results: list[_Value] = field(default_factory=list)

    @property
    def is_view(self) -> bool:
        return bool(self.call.op.is_view)


class Recorder(TorchDispatchMode):
    def __init__(self, sizes: DynamicSizes) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._sizes, self._numbers = sizes, itertools.count()
        self._known: dict[int, tuple[_Value, Tensor]] = {}
        """By the id of a tensor that the model holds: its value, and the fake one for it."""
        self._alive: list[Tensor] = []
        self._inputs: list[_Value] = []
        self._captured: dict[int, Tensor] = {}
        self._calls: list[_Called] = []
        self._results: dict[object, FakeTensor] = {}
        """Later layers repeat the first one's calls, and working out a fake result is slow."""
        self._paths, self._layer, self._stage = [""], "", 0

    def input(self, shape: Sequence[int | str], dtype: torch.dtype, device: torch.device) -> Tensor:
        """A contiguous one, which the call may write to. A text names a dynamic size."""
        with self._sizes.fake_mode:
            dims = [self._sizes.by_name[n] if isinstance(n, str) else n for n in shape]
            fake = torch.empty(dims, dtype=dtype, device=device)
        self._inputs.append(self._define(fake, fake))
        return fake

    def follow(self, model: nn.Module) -> None:
        """Hooks into it for good, so give it a copy. The members of its lists are the layers."""
        for path, module in model.named_modules():
            parent = path.rpartition(".")[0]
            is_layer = bool(path) and isinstance(model.get_submodule(parent), nn.ModuleList)
            module.register_forward_pre_hook(lambda *_, a=(path, is_layer): self._enter(*a))
            module.register_forward_hook(lambda *_: self._leave(), always_call=True)

    def record(self, function: Callable[[], Tensor]) -> Recording:
        try:
            with _tracing(), self._sizes.fake_mode, self:
                result = self._value_of(function())
        except (DataDependentOutputException, DynamicOutputShapeException) as error:
            raise CannotRecord(f"{last_line(error)} depends on a tensor's values") from error
        stages = list(self._stages(result))
        needed = {result.number, *(number for stage in stages for number in stage.inputs)}
        inputs = {v.number: index for index, v in enumerate(self._inputs) if v.number in needed}
        captured = {number: t for number, t in self._captured.items() if number in needed}
        return Recording(stages, inputs, captured, result.number, self._sizes.guards())

    def _enter(self, path: str, is_layer: bool) -> None:
        if is_layer and not self._layer:
            self._layer, self._stage = path, self._stage + 1
        self._paths.append(path)

    def _leave(self) -> None:
        if (path := self._paths.pop()) and path == self._layer:
            self._layer, self._stage = "", self._stage + 1

    def __torch_dispatch__(
        self, op: Any, types: Sequence[type], args: Any = (), kwargs: Any = None
    ) -> Any:
        if any(map(is_traceable_wrapper_subclass_type, types)):
            return NotImplemented  # It comes back as calls on the plain tensors inside.
        if op is torch.ops.prim.device.default:
            return op(*args)
        if op is aten.lift_fresh.default:  # `torch.tensor(...)`
            return self._constant(args[0])
        if any(isinstance(argument, torch.ScriptObject) for argument in args):
            raise CannotRecord(f"{op} takes an object that is no tensor, such as a packed weight")
        return self._call(op, *args, **kwargs or {})

    def _call(self, op: Any, /, *args: Any, **kwargs: Any) -> Any:
        reads: list[_Value] = []

        def refer(tensor: Tensor) -> Ref:
            reads.append(self._value_of(tensor))
            return Ref(len(reads) - 1)

        arguments, keywords = frozen(args, refer), frozen(tuple(kwargs.items()), refer)
        key = op, arguments, keywords, *((value.layout, value.offset) for value in reads)
        returned, schema = self._run(key, op, args, kwargs), schema_of(op)
        is_list = isinstance(returned, list | tuple)
        tensors = {
            index: result
            for index, result in enumerate(returned if is_list else [returned])
            if isinstance(result, Tensor)
        }
        if schema.returns and not tensors:
            return returned  # A question about sizes.
        if schema.is_mutable or torch.Tag.nondeterministic_seeded in op.tags:
            names = (argument.name for argument in schema.arguments)
            self._check(op, dict(zip(names, args, strict=False)) | kwargs)
        has_effect = schema.is_mutable or not schema.returns
        if torch.Tag.inplace_view in op.tags:  # From here on, the tensor stands for a view.
            op, has_effect = _out_of_place(op), False
        new = {i: t for i, t in tensors.items() if not (has_effect and id(t) in self._known)}
        call = Call(op, arguments, keywords, tuple(new), is_list, _line())
        called = _Called(call, reads, self._stage, self._paths[-1], has_effect)
        called.results = [self._define(tensor, tensor, called) for tensor in new.values()]
        self._calls.append(called)
        return returned

    def _run(self, key: object, op: Any, args: Any, kwargs: Any) -> Any:
        if (earlier := self._results.get(key)) is not None:
            return self._twin(earlier)
        returned = op(*self._fakes(args), **self._fakes(kwargs))
        is_fresh = isinstance(returned, FakeTensor) and not schema_of(op).is_mutable
        if is_fresh and returned.constant is None:
            self._results[key] = self._twin(returned)
        return returned

    def _twin(self, fake: FakeTensor) -> FakeTensor:
        with in_kernel_invocation_manager(self._sizes.fake_mode):
            meta = aten.alias.default(fake)
        return FakeTensor(self._sizes.fake_mode, meta, fake.fake_device)

    def _constant(self, tensor: Tensor) -> Any:
        """A short one is spelt out in ops, so that passes see its values."""
        if not 0 < tensor.numel() <= _LONGEST_LITERAL:
            return self._call(aten.clone.default, tensor)
        with internals.unset_fake_temporarily():
            number, *others = tensor.flatten().tolist()
        like = {"dtype": tensor.dtype, "device": tensor.device}
        if others:
            pieces = [self._call(aten.full.default, [1], own, **like) for own in (number, *others)]
            joined = self._call(aten.cat.default, pieces)
            return self._call(aten.view.default, joined, list(tensor.shape))
        full = self._call(aten.full.default, list(tensor.shape), number, **like)
        fake = aten.lift_fresh.default(tensor)  # This one knows its value.
        self._known[id(fake)] = self._value_of(full), fake
        return fake

    def _check(self, op: Any, given: Mapping[str, Any]) -> None:
        """A step is run ahead and for trial, so it may change nothing but its inputs."""
        schema = schema_of(op)
        is_attention = any(argument.name == "dropout_p" for argument in schema.arguments)
        if torch.Tag.nondeterministic_seeded in op.tags and (
            given.get("dropout_p") or not is_attention
        ):
            raise CannotRecord(f"{_line()} draws random numbers, as dropout does before eval()")
        written = (a.name for a in schema.arguments if a.alias_info and a.alias_info.is_write)
        for tensor in internals.tree_leaves([given.get(name) for name in written]):
            if tensor is not None and self._value_of(tensor).base.number in self._captured:
                raise CannotRecord(f"{_line()} writes to a tensor of the model")

    def _fakes(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self._known[id(value)][1]
        if isinstance(value, dict):
            return {name: self._fakes(item) for name, item in value.items()}
        return [*map(self._fakes, value)] if type(value) in (list, tuple) else value

    def _value_of(self, tensor: Tensor) -> _Value:
        if id(tensor) not in self._known:
            if isinstance(tensor, FakeTensor):
                raise CannotRecord(f"{_line()} reads a tensor that no torch op made")
            layout = Layout.of(tensor)
            self._captured[self._define(tensor, self._sizes.fake(layout)).number] = tensor
        return self._known[id(tensor)][0]

    def _define(self, tensor: Tensor, fake: Tensor, producer: _Called | None = None) -> _Value:
        value = _Value(
            next(self._numbers), Layout.of(tensor), frozen(fake.storage_offset()), producer
        )
        self._known[id(tensor)] = value, fake
        self._alive.append(tensor)  # Or another tensor could get its id.
        return value

    def _stages(self, result: _Value) -> Iterator[Stage]:
        """Each repeats the views that it reads, so that only whole tensors pass between them."""
        used, live = {result}, list[_Called]()
        for called in reversed(self._calls):
            if called.has_effect or not used.isdisjoint(called.results):
                live.append(called)
                used.update(called.reads)
        live.reverse()
        wanted = {result} | {
            value.base
            for called in live
            for value in called.reads
            if (source := value.base.producer) and source.stage != called.stage
        }
        for _, calls in itertools.groupby(live, lambda called: called.stage):
            builder = _SubgraphBuilder()
            for called in calls:
                if not called.is_view or result in called.results:
                    builder.add(called)
            if builder.calls:
                yield builder.stage(wanted)


class _SubgraphBuilder:
    def __init__(self) -> None:
        self.refs: dict[_Value, int] = {}
        self.inputs: list[_Value] = []
        self.calls: list[tuple[Call, tuple[int, ...]]] = []
        self.paths: list[str] = []

    def add(self, called: _Called) -> None:
        reads = tuple(map(self._ref, called.reads))
        self.calls.append((called.call, reads))
        self.paths.append(called.path)
        for value in called.results:
            self.refs[value] = len(self.refs)

    def _ref(self, value: _Value) -> int:
        if value not in self.refs:
            if value.producer and value.producer.is_view:
                self.add(value.producer)
            else:
                self.refs[value] = len(self.refs)
                self.inputs.append(value)
        return self.refs[value]

    def stage(self, wanted: set[_Value]) -> Stage:
        outputs = [value for value in self.refs if value in wanted and value not in self.inputs]
        inputs = tuple((self.refs[value], value.layout) for value in self.inputs)
        subgraph = Subgraph(inputs, tuple(self.calls), tuple(self.refs[v] for v in outputs))
        reads, writes = (tuple(v.number for v in values) for values in (self.inputs, outputs))
        return Stage(subgraph, tuple(self.paths), reads, writes)


@contextlib.contextmanager
def _tracing() -> Iterator[None]:
    """Models take their traceable paths, and autocast keeps no fake copy of a weight."""
    cached = torch.is_autocast_cache_enabled()
    try:
        torch.set_autocast_cache_enabled(False)
        with internals.as_if_compiling(), internals.enable_python_dispatcher():
            yield
    finally:
        torch.set_autocast_cache_enabled(cached)


def _out_of_place(op: Any) -> Any:
    """`transpose_.default` is `transpose.int`."""

    def types(overload: Any) -> list[str]:
        return [str(argument.type) for argument in schema_of(overload).arguments]

    packet = getattr(aten, op.overloadpacket.__name__.removesuffix("_"))
    overloads = (getattr(packet, name) for name in packet.overloads())
    return next(overload for overload in overloads if types(overload) == types(op))


def _line() -> str:
    """The one of the model's own source that is running."""
    frame: FrameType | None = inspect.currentframe()
    while frame and frame.f_code.co_filename.startswith(_NOT_THE_MODEL):
        frame = frame.f_back
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}" if frame else ""


def last_line(error: Exception) -> str:
    """That of the model's own source, on the way to where it was raised."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith(_NOT_THE_MODEL)] or frames
    return f"{Path(own[-1].filename).name}:{own[-1].lineno}"
