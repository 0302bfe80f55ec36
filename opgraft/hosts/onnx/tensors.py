"""Reads and converts weights a chunk at a time, so that none has to fit in memory."""

from __future__ import annotations

import io
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from opgraft.hosts.onnx.nodes import ONNX_DTYPES, all_graphs
from opgraft.ir.weights import Panels

Array = NDArray[Any]
Source = Callable[[], Array]
"""Gives a view of a weight. Each call maps the file anew, so that read pages can leave again."""

INLINE_BYTES = 1024
"""Up to this size, a tensor stays in the model's own file."""
_CHUNK_ELEMENTS = 1 << 22


class Converted(ir.LazyTensor):
    """A tensor whose elements are computed when it is written."""

    def __init__(self, chunks: Callable[[], Iterator[Array]], dtype: str, shape: Sequence[int]):
        self.chunks = chunks
        super().__init__(self._whole, ONNX_DTYPES[dtype], ir.Shape(shape))

    def tofile(self, file: IO[bytes]) -> None:
        for chunk in self.chunks():
            file.write(chunk.astype(self.dtype.numpy(), order="C").reshape(-1).view(np.uint8).data)

    def _whole(self) -> ir.TensorProtocol:
        self.tofile(buffer := io.BytesIO())
        elements = np.frombuffer(buffer.getbuffer(), self.dtype.numpy())
        return ir.Tensor(elements.reshape(self.shape.numpy()))


def replace_tensors(
    model: ir.Model, new_for: Callable[[ir.TensorProtocol], ir.TensorProtocol]
) -> None:
    """Visits each initializer, and each tensor that a node holds."""
    for graph in all_graphs(model):
        for value in graph.initializers.values():
            if value.const_value is not None:
                value.const_value = new_for(value.const_value)
        for node in graph:
            for name, attr in list(node.attributes.items()):
                if attr.type == ir.AttributeType.TENSOR and not attr.is_ref():
                    node.attributes[name] = ir.AttrTensor(
                        name, new_for(attr.value), attr.doc_string
                    )
                elif attr.type == ir.AttributeType.TENSORS and not attr.is_ref():
                    tensors = [*map(new_for, attr.value)]
                    node.attributes[name] = ir.AttrTensors(name, tensors, attr.doc_string)


def all_tensors(model: ir.Model) -> list[ir.TensorProtocol]:
    found: list[ir.TensorProtocol] = []

    def keep(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        found.append(tensor)
        return tensor

    replace_tensors(model, keep)
    return found


def source_of(tensor: ir.TensorProtocol) -> Source:
    if isinstance(tensor, ir.ExternalTensor):
        dtype, shape = tensor.dtype.numpy(), tensor.shape.numpy()
        return lambda: np.asarray(np.memmap(tensor.path, dtype, "r", tensor.offset or 0, shape))
    return tensor.numpy


def chunks_of(source: Source, axis: int = 0, multiple: int = 1) -> Iterator[Array]:
    """Cut along `axis`, at multiples of `multiple`."""
    whole = source()
    step = max(_CHUNK_ELEMENTS * whole.shape[axis] // max(whole.size * multiple, 1), 1) * multiple
    for start in range(0, whole.shape[axis], step):
        mapped = source() if isinstance(whole.base, np.memmap) and start else whole
        yield mapped[(*[slice(None)] * axis, slice(start, start + step))]


def holds_exactly(source: Source, dtype: str) -> bool:
    """Whether every bit of an fp32 tensor comes back from `dtype`."""
    with np.errstate(all="ignore"):
        return all(
            np.array_equal(
                chunk.astype(ONNX_DTYPES[dtype].numpy()).astype(np.float32).view(np.uint32),
                chunk.view(np.uint32),
            )
            for chunk in chunks_of(source)
        )


def transposed(matrix: ir.TensorProtocol) -> ir.LazyTensor:
    def whole() -> ir.TensorProtocol:
        turned = np.ascontiguousarray(matrix.numpy().T)
        if isinstance(matrix, ir.ExternalTensor):
            matrix.release()
        return ir.Tensor(turned, matrix.dtype)

    return ir.LazyTensor(whole, matrix.dtype, ir.Shape(matrix.shape.numpy()[::-1]))


def packed(source: Source, dtype: str, panels: Panels) -> Converted:
    def chunks() -> Iterator[Array]:
        for chunk in chunks_of(source, panels.out_axis, panels.width):
            columns = chunk if panels.out_axis else chunk.T
            if spare := -columns.shape[1] % panels.width:
                columns = np.pad(columns, [(0, 0), (0, spare)])
            yield columns.reshape(len(columns), -1, panels.width).transpose(1, 0, 2)

    return Converted(chunks, dtype, panels.stored_shape)
