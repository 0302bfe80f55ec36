"""Holds the sizes that we infer to those of a real run."""

import numpy as np
import onnx
import onnx_ir as ir
from onnx_graphs import unoptimised

from opgraft.hosts.onnx.dims import SYMBOL
from opgraft.hosts.onnx.shapes import Shapes


def assert_inferred_sizes_are_real(proto, feeds):
    """Returns how many static sizes it checked, or None if onnxruntime refuses the run."""
    probe = onnx.ModelProto.FromString(proto.SerializeToString())
    del probe.graph.value_info[:], probe.graph.output[:]
    names = [name for node in probe.graph.node for name in node.output if name]
    probe.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    try:
        results = unoptimised(probe.SerializeToString()).run(None, feeds)
    except Exception:
        return None
    model, real = ir.from_proto(proto), feeds | dict(zip(names, results, strict=True))
    shapes, symbols, checked = Shapes(model), {}, 0
    for value in (*model.graph.inputs, *(v for node in model.graph for v in node.outputs)):
        sizes, array = shapes.sizes_of(value), real.get(value.name)
        if sizes is None or not isinstance(array, np.ndarray):
            continue
        subject = f"{value.name} is {array.shape}, not {sizes}"
        assert len(sizes) == array.ndim, subject
        for size, length in zip(sizes, array.shape, strict=True):
            if SYMBOL.fullmatch(str(size)):
                size = symbols.setdefault(str(size), length)
            checked += isinstance(size, int)
            size = size if isinstance(size, int) else size.evaluate(symbols)
            assert not isinstance(size, int) or size == length, subject
        if (elements := shapes.integers(value)) is not None:
            assert elements == array.ravel().tolist(), value.name
    return checked
