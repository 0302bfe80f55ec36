"""Runs a quantised layer by itself, compiled, where the compiled step does not: in a prompt.

Op by op, a layer would pass through several dense copies of its weight, some in 32 bits.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from msgspec.structs import astuple
from torch import Tensor
from torch.overrides import TorchFunctionMode

from opgraft.common.messages import warn_of_failure
from opgraft.hosts.fx import internals
from opgraft.hosts.fx.internals import dispatch_modes, is_traceable_wrapper_subclass_type
from opgraft.hosts.fx.recording import CannotRecord, Recorder
from opgraft.hosts.fx.subgraphs import DynamicSizes, is_aligned_in_memory
from opgraft.integrations.torch_compile.graphs import target_for
from opgraft.integrations.torch_compile.recordings import Compiler, Program
from opgraft.pipeline.options import Options
from opgraft.targets.schema import CpuTarget, GpuTarget

Function = Callable[[Tensor, Mapping[str, Tensor]], Tensor]
_TOKENS = "tokens"
_LEAST_BYTES = 1 << 16
"""A smaller layer is through its ops sooner than it would be compiled."""


class _Compiled(NamedTuple):
    program: Program
    x: list[int]
    parts: Mapping[int, int]
    constants: Mapping[int, Tensor]


class Layers:
    """Equal layers share a program. It holds none of their tensors."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self._known: dict[Hashable, list[_Compiled] | None] = {}
        self._bounds: dict[torch.device, list[int]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Layers, (self.options,)

    def run(
        self,
        kind: Hashable,
        function: Function,
        x: Tensor,
        tensors: Mapping[str, Tensor],
        parts: list[Tensor] | None = None,
    ) -> Tensor:
        """`function(x, tensors)`, which equals any other of this `kind`.

        On a GPU a prompt waits for this code, so a caller that has their `parts` gives them.
        """
        parts = parts or [part for tensor in tensors.values() for part in _inner(tensor)]
        if not _can_compile(x, parts):
            return function(x, tensors)
        rows, tokens = x.reshape(-1, x.shape[-1]).contiguous(), math.prod(x.shape[:-1])
        rows = rows if is_aligned_in_memory(rows) else rows.clone()
        sizes = {_TOKENS: tokens}
        layouts = ((p.shape, p.stride(), p.dtype, p.device, is_aligned_in_memory(p)) for p in parts)
        key = kind, x.dtype, x.shape[-1], self._range_of(tokens, x), *tensors, *layouts
        if (known := self._known.setdefault(key, [])) is None:
            return function(x, tensors)
        if not (found := next((own for own in known if own.program.holds_at(sizes)), None)):
            try:
                known.append(found := self._compile(function, rows, tensors, parts))
            except Exception as error:
                if self.options.strict and not isinstance(error, CannotRecord):
                    raise
                self._known[key] = None
                warn_of_failure(error, "a quantised layer runs op by op in the prompt")
                return function(x, tensors)
        inputs = {number: parts[index] for number, index in found.parts.items()}
        inputs |= {**found.constants, **dict.fromkeys(found.x, rows)}
        return found.program.bound(sizes, inputs)().view(*x.shape[:-1], -1)

    def _range_of(self, tokens: int, x: Tensor) -> int:
        """A graph that was left to Inductor has no guard against the counts that we would take."""
        if x.device not in self._bounds:
            target, bounds = target_for(self.options, [x]), [1]
            if isinstance(target, CpuTarget | GpuTarget):
                gains = target.preferences.quantised
                bounds += [gains.max_tokens, *astuple(gains.max_tokens_against_kernel)]
            self._bounds[x.device] = bounds
        return sum(tokens > bound for bound in self._bounds[x.device])

    def _compile(
        self, function: Function, rows: Tensor, tensors: Mapping[str, Tensor], parts: list[Tensor]
    ) -> _Compiled:
        sizes = {_TOKENS: len(rows)}
        with internals.compile_lock, torch.inference_mode(False), torch.no_grad():
            recorder = Recorder(DynamicSizes(sizes))
            x = recorder.input((_TOKENS, rows.shape[1]), rows.dtype, rows.device)
            recording = recorder.record(lambda: function(x, tensors).contiguous())
            program = Compiler(self.options).program(recording, sizes, sizes)
        places = {id(part): index for index, part in enumerate(parts)}
        own = {n: places[id(t)] for n, t in recording.captured.items() if id(t) in places}
        constants = {n: t for n, t in recording.captured.items() if n not in own}
        return _Compiled(program, [*recording.inputs], own, constants)


def _can_compile(x: Tensor, parts: list[Tensor]) -> bool:
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (x, *parts)):
        return False
    is_plain = type(x) is Tensor and x.device.type in ("cpu", "cuda") and x.numel() > 0
    is_watched = dispatch_modes() or torch.is_autocast_enabled(x.device.type)
    is_here = all(part.device == x.device for part in parts)
    return is_plain and is_here and not is_watched and sum(p.nbytes for p in parts) >= _LEAST_BYTES


def _inner(tensor: Any) -> list[Tensor]:
    if not is_traceable_wrapper_subclass_type(type(tensor)):
        return [tensor]
    names, _ = tensor.__tensor_flatten__()
    return [part for name in names for part in _inner(getattr(tensor, name))]


def is_quantised(weight: object) -> bool:
    """Whether it is a tensor subclass around codes, as torchao's are."""
    return is_traceable_wrapper_subclass_type(type(weight)) and _have_codes(_inner(weight))


def _have_codes(parts: list[Tensor]) -> bool:
    return any(part.itemsize == 1 or not part.is_floating_point() for part in parts)


class Subclasses(TorchFunctionMode):
    """Within it, a linear layer whose weight is such a subclass goes to `layers`."""

    def __init__(self, layers: Layers) -> None:
        self._layers = layers

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_layer = func is F.linear and not kwargs and not torch.compiler.is_compiling()
        if not (is_layer and is_traceable_wrapper_subclass_type(type(args[1]))):
            return func(*args, **kwargs or {})
        x, weight, bias = args[0], args[1], args[2] if len(args) > 2 else None
        names, context = weight.__tensor_flatten__()
        parts = [part for name in names for part in _inner(getattr(weight, name))]
        if not _have_codes(parts):
            return func(*args)
        tensors = {"weight": weight} | ({} if bias is None else {"bias": bias})
        kind: Any = type(weight), weight.shape, *names, repr(context)
        return self._layers.run(
            kind, _linear, x, tensors, parts + ([] if bias is None else _inner(bias))
        )


def _linear(x: Tensor, tensors: Mapping[str, Tensor]) -> Tensor:
    return F.linear(x, tensors["weight"], tensors.get("bias"))
