"""Runs one fused op on real tensors, through its planner and kernel or through its expansion."""

import contextlib
from unittest import mock

import torch
from hypothesis import settings
from hypothesis import strategies as st
from xdsl.dialects.builtin import ModuleOp

import opgraft.runtime.torch_ops  # noqa: F401 (registers the ops)
from opgraft.declarations.kernel import Kernel
from opgraft.hosts.fx import emitter
from opgraft.hosts.fx.sizes import RealStrides
from opgraft.hosts.fx.types import dtype_name
from opgraft.ir import core
from opgraft.ir.fused.linear import Layer, LinearAttrs
from opgraft.ir.types import TensorType
from opgraft.lowering.plan import only
from opgraft.pipeline.lower import lower
from opgraft.pipeline.options import Options
from opgraft.targets.catalog import load_target

LAYOUTS = ("contiguous", "sliced", "stepped", "transposed")
layouts = st.sampled_from(LAYOUTS)
dtypes = st.sampled_from(["bf16", "fp16", "fp32"])


def examples(count):
    """Each builds a kernel. `--hypothesis-profile=thorough` draws five times as many."""
    return settings(max_examples=count * settings().max_examples // 100)


def one_layer(*arguments, **named):
    return LinearAttrs((Layer(*arguments, **named),))


def laid_out(tensor, layout):
    """The same values with other strides. Whatever lies between them is NaN."""
    if layout == "contiguous" or not tensor.ndim:
        return tensor
    if layout == "transposed":
        axes = list(reversed(range(tensor.ndim)))
        return tensor.permute(axes).contiguous().permute(axes)
    *leading, width = tensor.shape
    storage = tensor.new_full((*leading, 2 * width + 3), torch.nan)
    view = (
        storage[..., 1 : width + 1] if layout == "sliced" else storage[..., 1 : 2 * width + 1 : 2]
    )
    return view.copy_(tensor)


def _op_on(kind, attrs, tensors):
    types = [TensorType.of(tensor.shape, dtype_name(tensor.dtype)) for tensor in tensors]
    inputs = [core.Input.of((), [type_]) for type_ in types]
    op = kind.from_operands(attrs, [value.result for value in inputs])
    return ModuleOp([*inputs, op]), op


def planned(kind, attrs, tensors, target):
    """A kernel may stand in for the target, and is then taken as it is."""
    module, op = _op_on(kind, attrs, tensors)
    if isinstance(target, Kernel):
        op.schedule = only(target)
        return op
    facts = RealStrides(dict(zip(op.operands, tensors, strict=True)))
    descriptor = load_target(target) if isinstance(target, str) else target
    lower(module, descriptor, Options(policy="always"), facts)
    return op


@contextlib.contextmanager
def _poisoned_allocations():
    """In deterministic mode `empty` fills with NaN, so an element that is not written shows."""

    def empty(shape, strides, dtype):
        return torch.empty_strided(shape, strides, dtype=dtype)

    torch.use_deterministic_algorithms(True)
    try:
        with mock.patch.object(torch._C._dynamo.guards, "_empty_strided_cpu", empty):
            yield
    finally:
        torch.use_deterministic_algorithms(False)


def run_kernel(kind, attrs, tensors, target, planned_for=None):
    return run_planned(planned(kind, attrs, planned_for or tensors, target), tensors)


def run_planned(op, tensors):
    before = [tensor.clone() for tensor in tensors]
    with _poisoned_allocations():
        results = getattr(torch.ops.opgraft, op.pattern())(tensors, op.spec())
    torch.testing.assert_close(tensors, before, rtol=0, atol=0, equal_nan=True)
    assert all(result.is_contiguous() for result in results)
    return results


def run_expansion(kind, attrs, tensors, *call):
    return emitter.run_expansion(_op_on(kind, attrs, tensors)[1], tensors, *call)
