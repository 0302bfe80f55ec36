"""The constants of a model: what is known of them, and storing them as a schedule asks."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import onnx_ir as ir
from xdsl.ir import SSAValue

from opgraft.hosts.onnx import tensors
from opgraft.hosts.onnx.cleanup import replace_value
from opgraft.hosts.onnx.nodes import VIEWS, Names, constant_tensor, dtype_name, graph_of, kind_of
from opgraft.hosts.onnx.writer import Writer
from opgraft.ir import core
from opgraft.ir.host import Constant
from opgraft.ir.op import Op, host_ids
from opgraft.ir.types import as_kernel_dtype, element_bytes, type_of, widens
from opgraft.ir.weights import Panels

_FOLDED_BYTES = 1 << 30
"""onnxruntime folds no larger constant, so a function body would convert it in every run."""
_WIDEST_PANEL = 32
_BF16_OPSET = 13
_LEAST_NARROWED_BYTES = 1 << 16


class View(NamedTuple):
    """A constant of the host, and the ops that lead from it to an operand."""

    root: ir.Value
    steps: list[Op[Any]]

    def source(self) -> tensors.Source:
        whole = tensors.source_of(_tensor(self.root))

        def viewed() -> tensors.Array:
            array = whole()
            for op in self.steps:
                if isinstance(op, core.Transpose):
                    array = array.transpose(op.attrs.axes)
                elif isinstance(op, core.Slice):
                    part = slice(op.attrs.start, op.attrs.stop, op.attrs.step)
                    array = array[(*[slice(None)] * op.attrs.axis, part)]
                else:
                    array = array.reshape([*map(int, op.type.shape)])
            return array

        return viewed


def view_of(value: SSAValue, host_values: Mapping[str, ir.Value]) -> View | None:
    """None unless `value` is a constant behind static views and casts that lose nothing."""
    steps: list[Op[Any]] = []
    while not isinstance(op := value.owner, core.Input):
        if not isinstance(op, core.Transpose | core.Slice | core.Reshape | core.Cast):
            return None
        rounds = isinstance(op, core.Cast) and not widens(type_of(op.input).dtype, op.type.dtype)
        if rounds or not all(isinstance(size, int) for size in op.type.shape):
            return None
        steps.insert(0, op)
        value = op.input
    root = host_values[host_ids(value)[0]]
    return None if constant_tensor(root) is None else View(root, steps)


class Weights:
    def __init__(self, model: ir.Model, names: Names) -> None:
        self._model, self._names = model, names
        self._opset = model.opset_imports.get("", 0)
        self._narrowest = functools.cache(lambda root: _narrowest_dtype(root, self._opset))
        self._private: dict[ir.Value, bool] = {}
        self._narrowed: dict[ir.Value, ir.Value] = {}
        self._halved: dict[ir.Value, int] = {}
        self.transposes: dict[ir.Value, ir.Value] = {}
        """Those that no graft comes to read are to be removed."""

    def describe(self, root: ir.Value) -> Constant:
        if root not in self._private:
            self._private[root] = _has_one_reader(root) and _can_be_folded(root)
        dtype, why_wide = self._narrowest(root)
        return Constant(as_kernel_dtype(dtype), self._private[root], why_wide)

    def packed(self, view: View, dtype: str, panels: Panels) -> ir.Value:
        return self._add(view.root, tensors.packed(view.source(), dtype, panels), "packed")

    def transposed(self, root: ir.Value) -> ir.Value | None:
        """None if other kinds of node read the matrix, since the file would then hold it twice."""
        if len({kind_of(node) for node in root.consumers()}) > 1 or root.is_graph_output():
            return None
        if root not in self.transposes:
            self.transposes[root] = self._add(root, tensors.transposed(_tensor(root)), "transposed")
        return self.transposes[root]

    def narrowed(self, root: ir.Value) -> ir.Value:
        """One copy for all readers, in the narrowest type that holds it."""
        tensor, dtype = _tensor(root), self._narrowest(root)[0]
        if dtype == dtype_name(tensor.dtype):
            return root
        if root not in self._narrowed:
            chunks = functools.partial(tensors.chunks_of, tensors.source_of(tensor))
            narrow = tensors.Converted(chunks, dtype, tensor.shape.numpy())
            self._narrowed[root] = self._add(root, narrow, dtype)
        return self._narrowed[root]

    def drop_wide_copies(self) -> list[ir.Value]:
        """Narrows the weights of the host's own nodes too. Returns those that are left unread."""
        for graph in self._model.graphs():
            for weight in [*filter(_is_worth_narrowing, graph.initializers.values())]:
                self.narrowed(weight)
        for wide, narrow in self._narrowed.items():
            for node, index in list(wide.uses()):
                if kind_of(node) == "Gather" and node.graph is not None:
                    # Only the rows that are looked up are widened.
                    node.replace_input_with(index, narrow)
                    _widen_result(node, Writer(self._opset, self._names, node.graph.append))
            if wide.uses():
                # onnxruntime folds this when it loads the model.
                writer = Writer(self._opset, self._names, graph_of(wide).append)
                wide.replace_all_uses_with(writer.cast(narrow, "fp32"))
        return list(self._narrowed)

    def summary(self) -> list[str]:
        count, megabytes = len(self._halved), sum(self._halved.values()) / 1e6
        text = f"{count} fp32 weight{'s are' if count > 1 else ' is'} stored in 16 bits"
        return [f"{text}, which loses no bit and saves {megabytes:.3g} MB."] if count else []

    def _add(self, root: ir.Value, tensor: ir.LazyTensor, suffix: str) -> ir.Value:
        original = _tensor(root)
        if tensor.dtype != original.dtype:
            self._halved[root] = original.nbytes // 2
        tensor.doc_string = original.doc_string
        tensor.metadata_props.update(original.metadata_props)
        value = ir.Value(
            name=self._names.fresh(f"{root.name}.{suffix}"),
            type=ir.TensorType(tensor.dtype),
            shape=tensor.shape,
            const_value=tensor,
        )
        graph_of(root).register_initializer(value)
        return value


def _tensor(root: ir.Value) -> ir.TensorProtocol:
    tensor = constant_tensor(root)
    assert tensor is not None
    return tensor


def _narrowest_dtype(root: ir.Value, opset: int) -> tuple[str, str]:
    """Also says why, if that is fp32."""
    tensor = _tensor(root)
    if tensor.dtype != ir.DataType.FLOAT:
        return dtype_name(tensor.dtype), ""
    if root.is_graph_output():
        return "fp32", "it is also an output"
    if not _can_be_folded(root):
        return "fp32", "onnxruntime would widen a weight of 1 GB again in every run"
    source = tensors.source_of(tensor)
    in_bf16 = tensors.holds_exactly(source, "bf16")
    if in_bf16 and opset >= _BF16_OPSET:
        return "bf16", ""
    if tensors.holds_exactly(source, "fp16"):
        return "fp16", ""
    return "fp32", f"bf16 needs opset {_BF16_OPSET}" if in_bf16 else "it needs all 32 bits"


def _can_be_folded(root: ir.Value) -> bool:
    """With room for the padding of its last panel."""
    shape = (tensor := _tensor(root)).shape.numpy()
    padded = tensor.size + _WIDEST_PANEL * max(shape, default=0)
    return bool(shape) and 0 < padded * element_bytes("fp32") < _FOLDED_BYTES


def _has_one_reader(value: ir.Value) -> bool:
    while len(uses := value.uses()) == 1 and not value.is_graph_output():
        node = next(iter(uses)).node
        if kind_of(node) not in VIEWS:
            return len(node.outputs) == 1
        value = node.outputs[0]
    return False


def _is_worth_narrowing(value: ir.Value) -> bool:
    tensor = constant_tensor(value)
    if tensor is None or tensor.dtype != ir.DataType.FLOAT or tensor.nbytes < _LEAST_NARROWED_BYTES:
        return False
    return bool(value.uses()) and not any(_is_quantised(use.node) for use in value.uses())


def _is_quantised(node: ir.Node) -> bool:
    """Providers recognise such a node by its constant operands, so no cast may hide them."""
    dtypes = (tensor.dtype for tensor in filter(None, map(constant_tensor, node.inputs)))
    has_codes = any(dtype.is_integer() and dtype.bitwidth <= 8 for dtype in dtypes)
    return "quantize" in node.op_type.lower() or has_codes


def _widen_result(node: ir.Node, writer: Writer) -> None:
    (rows,) = node.outputs
    cast = writer.nodes("Cast", [rows], 1, "", to=int(ir.DataType.FLOAT))
    replace_value(rows, cast.outputs[0])
    cast.replace_input_with(0, rows)
    rows.type = rows.shape = None
