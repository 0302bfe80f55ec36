"""Runs torch code with every float widened to float64, whatever casts it makes."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np
import torch
from torch.fx import Interpreter

from opgraft.hosts.fx.attention import GPU_KERNELS
from opgraft.hosts.fx.call import by_name
from opgraft.hosts.fx.emitter import run_expansion
from opgraft.hosts.fx.internals import OpOverload, schema_of, sdpa_math, tree_leaves, tree_map
from opgraft.hosts.fx.types import dtype_name
from opgraft.ir.fused import FUSED_OPS
from opgraft.ir.fused.decode_attention import DecodeAttentionAttrs
from opgraft.ir.types import KERNEL_DTYPES, TensorType
from opgraft.runtime.specs import decode
from opgraft.verify.compare import Array
from opgraft.verify.torch.quantised_ops import IN_FLOAT64

aten = torch.ops.aten

_WIDE = {
    **dict.fromkeys((torch.bfloat16, torch.float16, torch.float32), torch.float64),
    torch.complex64: torch.complex128,
}
_FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_COMPLEX = {torch.complex128: torch.complex64}
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def call_in_float64(target: Any, /, *args: Any, **kwargs: Any) -> Any:
    """An op of ours runs as its expansion, and one with no float64 kernel in the best that it has.

    Tensors that it writes keep their type, and so do views, which must share their memory.
    """
    if getattr(target, "namespace", "") == "opgraft":
        return _expanded(target.overloadpacket.__name__, *args)
    schema = schema_of(target) if isinstance(target, OpOverload) else None
    if target is aten.view.dtype:
        return _reinterpreted(*args)
    if schema is None or (target.is_view and target is not aten.view_as_complex.default):
        return target(*args, **kwargs)
    if schema.is_mutable:
        return _writing(target, args, kwargs)
    if target.overloadpacket in GPU_KERNELS:
        return _attended(target, args, kwargs)
    if target.name() == "aten::_grouped_mm" and [t.ndim for t in args[:2]] == [2, 3]:
        return _grouped(*by_name(target, args, kwargs).values())
    own = IN_FLOAT64.get(target.name())
    if own and (result := own(target, by_name(target, args, kwargs))) is not None:
        return result
    try:
        return _called(target, args, kwargs, _WIDE)
    except RuntimeError:
        return _with_no_float64(target, args, kwargs)


def array_of(tensor: torch.Tensor) -> Array:
    """A copy on the host, in the same type."""
    tensor = tensor.detach().to_dense().to("cpu", copy=True).resolve_conj().resolve_neg()
    name = str(tensor.dtype).removeprefix("torch.")
    if hasattr(ml_dtypes, name):
        bits: Array = tensor.view(_BITS[tensor.element_size()]).numpy()
        return bits.view(np.dtype(name))
    return np.asarray(tensor.numpy())


def same_bits(first: torch.Tensor, second: torch.Tensor) -> bool:
    if first.is_complex():
        first, second = (torch.view_as_real(t.resolve_conj()) for t in (first, second))
    return torch.equal(*(t.resolve_neg().view(_BITS[t.element_size()]) for t in (first, second)))


def _converted(dtypes: Mapping[torch.dtype, torch.dtype], value: Any) -> Any:
    if isinstance(value, torch.Tensor) and value.dtype in dtypes:
        return value.to(dtypes[value.dtype])
    return dtypes.get(value, value) if isinstance(value, torch.dtype) else value


def _called(
    target: Any, args: Sequence[Any], kwargs: Any, dtypes: Mapping[torch.dtype, torch.dtype]
) -> Any:
    args, kwargs = tree_map(partial(_converted, dtypes), (args, kwargs))
    return target(*args, **kwargs)


def _attended(target: Any, args: Sequence[Any], kwargs: Any) -> tuple[Any, ...]:
    """These kernels have no float64, and cuDNN's would read its bits as fp16 without a word."""
    named = by_name(target, args, kwargs)
    names = ("query", "key", "value", "attn_bias", "dropout_p", "is_causal")
    wide = (_converted(_WIDE, named.get(name)) for name in names)
    exact, _ = sdpa_math(*wide, scale=named["scale"], enable_gqa=True)
    if named.get("compute_log_sumexp", True):
        return exact, *_called(target, args, kwargs, dict.fromkeys(_FLOATS, torch.float16))[1:]
    unused = schema_of(target).returns[1:]
    return exact, *(exact.new_empty(0) if str(r.type) == "Tensor" else 0 for r in unused)


def _grouped(
    rows: torch.Tensor, stack: torch.Tensor, ends: torch.Tensor, bias: Any, _: Any
) -> torch.Tensor:
    result = rows.new_zeros((len(rows), stack.shape[-1]), dtype=torch.float64)
    for group, (start, end) in enumerate(itertools.pairwise([0, *ends.tolist()])):
        if start < end:
            product = rows[start:end].double() @ stack[group].double()
            result[start:end] = product if bias is None else product + bias[group]
    return result


def _with_no_float64(target: Any, args: Sequence[Any], kwargs: Any) -> Any:
    """As for users' own ops."""
    errors = []
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        try:
            return _called(target, args, kwargs, dict.fromkeys(_FLOATS, dtype) | _COMPLEX)
        except RuntimeError as error:
            errors.append(error)
    raise errors[0]


def _writing(target: Any, args: Sequence[Any], kwargs: Any) -> Any:
    """Its other operands follow the tensor that it writes, since many such ops promote nothing."""
    written = written_by(target, args, kwargs)
    dtype = next((t.dtype for t in written if t.dtype in _FLOATS), None)
    if dtype is None or torch.Tag.pointwise in target.tags or target is aten.copy_.default:
        return target(*args, **kwargs)

    def following(value: Any) -> Any:
        is_written = any(value is tensor for tensor in written)
        return value if is_written else _converted(dict.fromkeys(_FLOATS, dtype), value)

    args, kwargs = tree_map(following, (args, kwargs))
    return target(*args, **kwargs)


def written_by(target: Any, args: Sequence[Any], kwargs: Any) -> list[torch.Tensor]:
    declared, given = schema_of(target).arguments, by_name(target, args, kwargs)
    values = [given[a.name] for a in declared if a.alias_info and a.alias_info.is_write]
    return [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]


def _reinterpreted(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Bits mean something only in the type that the tensor would have had."""
    if tensor.dtype == torch.float64 and dtype.itemsize < 8:
        tensor = tensor.to(torch.float32 if dtype.itemsize == 4 else torch.bfloat16)
    return tensor.view(dtype)


def _expanded(pattern: str, operands: list[torch.Tensor], spec: str) -> list[torch.Tensor]:
    kind = FUSED_OPS[pattern]
    # Its casts all become float64, so any type that the op accepts will do.
    attrs = decode(kind, spec)[0]
    usual = attrs.dtype if isinstance(attrs, DecodeAttentionAttrs) else "bf16"
    others, types = kind.other_dtypes(attrs), []
    for name, tensor in zip(kind.operand_names(attrs), operands, strict=True):
        floats = (own for own in (usual, *KERNEL_DTYPES) if own in others.get(name, KERNEL_DTYPES))
        dtype = next(floats) if tensor.dtype in _FLOATS else dtype_name(tensor.dtype)
        types.append(TensorType.of(tensor.shape, dtype))
    op = kind.from_types(attrs, types)
    return run_expansion(op, [_converted(_WIDE, tensor) for tensor in operands], call_in_float64)


class EagerRun(Interpreter):
    def arrays(self, inputs: Sequence[Any]) -> list[Any]:
        return [array_of(result) for result in self.run(*inputs)]

    def call_function(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if target is torch.ops.aten.view_as_complex.default:
            # Inductor may have given its input other strides than were traced.
            args = (args[0].clone(memory_format=torch.contiguous_format),)
        return self.call(target, *args, **kwargs)

    def call(self, target: Any, /, *args: Any, **kwargs: Any) -> Any:
        return target(*args, **kwargs)


class Float64Run(EagerRun):
    def call(self, target: Any, /, *args: Any, **kwargs: Any) -> Any:
        return call_in_float64(target, *args, **kwargs)
