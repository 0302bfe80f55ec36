"""Random ONNX graphs whose sizes are hard to know, and which state wrong ones.

Each op gets its sizes from a constant, from an input, or from the shape of a value.
`python tests/support/random_shapes.py FIRST LAST` checks a range of seeds.
"""

import contextlib
import random
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from inferred_sizes import assert_inferred_sizes_are_real
from onnx import helper, numpy_helper
from onnx_graphs import assert_close, normal, run, saved, unoptimised, weight

import opgraft

MOST, LEAST = 2**63 - 1, -(2**63)


class Graph:
    def __init__(self, seed, steps=3):
        self.random, self.nodes, self.constants = random.Random(seed), [], {}
        self.opset = self.pick(13, 14, 18, 21)
        x = normal(*(self.pick(0, 1, 1, 2, 3, 3, 4, 6) for _ in range(self.pick(1, 2, 3))), 8)
        self.feeds, self.value, self.shape = {"x": x}, "x", x.shape
        self.declared = {
            "x": [self.pick(size, "N", f"n{axis}") for axis, size in enumerate(x.shape)]
        }
        self.was_empty = not x.size
        moves = [getattr(self, name) for name in dir(self) if name.startswith("by_")]
        for _ in range(steps):
            self.attempt(self.pick(*moves))

    def attempt(self, move):
        """It is taken back unless onnxruntime runs it."""
        before = [*self.nodes], {**self.feeds}, {**self.constants}
        try:
            value = move()
            (result,) = run(unoptimised(self.model([value]).SerializeToString()), self.feeds)
            assert result.ndim and result.size < 10_000
            self.value, self.shape = value, result.shape
            self.was_empty |= not result.size
        except Exception:
            self.nodes, self.feeds, self.constants = before

    def model(self, outputs):
        inputs = [
            helper.make_tensor_value_info(
                name, helper.np_dtype_to_tensor_dtype(a.dtype), self.declared.get(name, a.shape)
            )
            for name, a in self.feeds.items()
        ]
        results = [helper.make_tensor_value_info(name, 1, None) for name in outputs]
        stored = [numpy_helper.from_array(a, name) for name, a in self.constants.items()]
        graph = helper.make_graph(self.nodes, "g", inputs, results, stored)
        return helper.make_model(
            graph, opset_imports=[helper.make_opsetid("", self.opset)], ir_version=10
        )

    def pick(self, *choices):
        return self.random.choice(choices)

    def op(self, kind, *inputs, outputs=1, **attributes):
        names = [f"v{len(self.nodes)}_{index}" for index in range(outputs)]
        self.nodes.append(helper.make_node(kind, inputs, names, **attributes))
        return self.pick(*names)

    def stored(self, array, fed=False):
        name = f"c{len(self.constants)}_{len(self.feeds)}"
        (self.feeds if fed else self.constants)[name] = np.asarray(array)
        return name

    def given(self, numbers, dtype=np.int64):
        return self.stored(np.array(numbers, dtype), fed=self.pick(False, False, True))

    def size(self, axis):
        """As a vector of one element."""
        if not self.pick(0, 1, 1, 1):
            return self.given([self.shape[axis]])
        return self.op("Gather", self.op("Shape", self.value), self.stored([axis]))

    @property
    def axis(self):
        return self.random.randrange(-len(self.shape), len(self.shape))

    def by_slice(self):
        bounds = (self.pick(0, 1, 2, -1, -2, -9, 9, MOST, LEAST, 2**31 - 1) for _ in "se")
        start, end = (self.pick(self.given([n]), self.given([n]), self.size(0)) for n in bounds)
        step = self.given([self.pick(1, 1, 1, 2, -1, -2)])
        return self.op("Slice", self.value, start, end, self.given([self.axis]), step)

    def by_reshape(self):
        rank = len(self.shape)
        sizes = [self.size(axis) for axis in self.random.sample(range(rank), rank)]
        sizes[self.random.randrange(rank)] = self.pick(self.given([-1]), sizes[0], self.given([0]))
        sizes += [self.given([1])] * self.pick(0, 1)
        flat = self.op("Reshape", self.value, self.stored([-1, self.shape[-1]]))
        zero = {"allowzero": self.pick(0, 1)} if self.opset > 13 and 0 not in self.shape else {}
        target = self.op("Concat", *sizes, axis=0)
        return self.op("Reshape", self.pick(self.value, flat), target, **zero)

    def by_flattened_layer(self):
        leading = [self.size(axis) for axis in range(len(self.shape) - 1)]
        flat = self.op("Reshape", self.value, self.stored([-1, self.shape[-1]]))
        product = self.op("MatMul", flat, self.stored(weight(self.shape[-1], self.shape[-1])))
        target = self.op("Concat", *leading, self.given([self.pick(-1, self.shape[-1])]), axis=0)
        result = self.op("Reshape", product, target)
        return self.pick(result, self.op("Add", result, self.value), self.op("Relu", result))

    def by_pad(self):
        pads = self.given([self.pick(0, 1, 2, -1) for _ in "be"])
        return self.op("Pad", self.value, pads, "", self.given([self.axis]))

    def by_compress(self):
        axis = self.axis
        kept = [self.pick(True, True, False) for _ in range(self.shape[axis])]
        return self.op("Compress", self.value, self.given(kept, bool), axis=axis)

    def by_window(self):
        kind = self.pick("Conv", "ConvTranspose", "MaxPool", "AveragePool", "LpPool")
        spatial, kernel = len(self.shape) - 2, self.pick(1, 2, 3)
        assert spatial > 0 and all(self.shape)
        options = {"strides": [self.pick(1, 2, 3)] * spatial, "kernel_shape": [kernel] * spatial}
        options |= self.pick({}, {}, {"dilations": [2] * spatial})
        options |= self.pick(
            {"pads": [self.pick(0, 1)] * 2 * spatial},
            {"auto_pad": self.pick("SAME_UPPER", "SAME_LOWER", "VALID")},
        )
        if "Pool" in kind:
            return self.op(kind, self.value, **options, ceil_mode=self.pick(0, 1))
        w = self.stored(weight(self.shape[1], self.shape[1], *[kernel] * spatial))
        return self.op(kind, self.value, w, **options)

    def by_resize(self):
        assert all(self.shape)
        if self.pick(True, False):
            scales = [self.pick(1, 1, 2, 0.7, 1.1) for _ in self.shape]
            return self.op("Resize", self.value, "", self.given(scales, np.float32))
        sizes = self.op("Concat", *(self.size(self.axis) for _ in self.shape), axis=0)
        return self.op("Resize", self.value, "", "", sizes)

    def by_reduction(self):
        axes = self.given([self.axis] * self.pick(0, 1, 1))
        flags = {"keepdims": self.pick(0, 1, 1, 2), "noop_with_empty_axes": self.pick(0, 1)}
        return self.op("ReduceSum", self.value, axes, **flags)

    def by_unit_axes(self):
        if self.pick(True, False):
            return self.op("Unsqueeze", self.value, self.given([self.axis]))
        return self.op("Squeeze", self.value, *self.pick([], [self.given([self.axis])]))

    def by_split(self):
        whole = self.shape[axis := self.axis]
        if self.pick(True, False):
            return self.op("Split", self.value, self.given([1, whole - 1]), axis=axis, outputs=2)
        lengths = self.pick([], [self.given(3)], [self.given([1, whole - 1])])
        parts = self.op(
            "SplitToSequence", self.value, *lengths, axis=axis, keepdims=self.pick(0, 1)
        )
        return self.op("SequenceAt", parts, self.given(self.pick(0, -1)))

    def by_repeats(self):
        rank, size = len(self.shape), self.size(self.axis)
        return self.pick(
            lambda: self.op("Tile", self.value, self.given([self.pick(1, 2)] * rank)),
            lambda: self.op("Concat", self.value, self.value, axis=self.axis),
            lambda: self.op(
                "Expand", self.value, self.op("Concat", size, self.given([1] * rank), axis=0)
            ),
            lambda: self.op("Transpose", self.value),
            lambda: self.op("Flatten", self.value, axis=self.axis),
        )()

    def by_range(self):
        size = self.op("Squeeze", self.size(axis := self.axis))
        limit = self.op(self.pick("Sub", "Div", "Min"), size, self.given(self.pick(1, 2)))
        bounds = self.pick(
            (self.given(self.pick(0, 1)), self.pick(size, limit)), (size, self.given(0))
        )
        rows = self.op("Range", *bounds, self.given(self.pick(1, 1, 2)))
        return self.op("Gather", self.value, rows, axis=axis)

    def by_branch(self):
        def branch(kind, *more, **attributes):
            node = helper.make_node(kind, [self.value, *more], [f"{kind}{count}"], **attributes)
            return helper.make_graph([node], "b", [], [onnx.ValueInfoProto(name=node.output[0])])

        count = len(self.nodes)
        other = self.pick(branch("Transpose"), branch("Concat", self.value, axis=0))
        flag = self.given(self.pick(True, False), bool)
        return self.op("If", flag, then_branch=branch("Neg"), else_branch=other)

    def site(self):
        width = self.shape[-1]
        if self.pick(True, False):
            product = self.op("MatMul", self.value, self.stored(weight(width, 8)))
            return self.op("Add", product, self.stored(weight(8)))
        square = self.op("Mul", self.value, self.value)
        total = self.op("ReduceSum", square, self.stored([-1]))
        # It is a mean only if the width is what the file will claim.
        mean = self.op("Div", total, self.stored(np.float32(self.pick(max(width, 1), 4))))
        root = self.op("Sqrt", self.op("Add", mean, self.stored(np.float32(0.25))))
        return self.op("Div", self.value, root)

    def with_stale_shapes(self, outputs):
        """Values, and outputs too, state their real shape with some sizes changed."""
        names = [name for node in self.nodes for name in node.output]
        probe = self.model([])
        probe.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
        model = self.model(outputs)
        real = dict(
            zip(names, run(unoptimised(probe.SerializeToString()), self.feeds), strict=True)
        )
        for name, array in real.items():
            if isinstance(array, np.ndarray) and array.dtype == np.float32 and self.pick(0, 1, 1):
                shape = [self.pick(size, size, size, 1, 4, "N", None) for size in array.shape]
                info = helper.make_tensor_value_info(name, 1, self.pick(*[shape] * 9, [1, *shape]))
                if name in outputs:
                    model.graph.output[outputs.index(name)].CopyFrom(info)
                else:
                    model.graph.value_info.append(info)
        return model


def check_inference(seed):
    graph = Graph(seed)
    return (
        assert_inferred_sizes_are_real(graph.model([graph.value]), graph.feeds)
        if graph.nodes
        else 0
    )


def check_rewrite(seed, folder, sessions=(onnxruntime.InferenceSession,)):
    """Returns how many sites were grafted. None if the stale shapes break the source too."""
    graph = Graph(seed, steps=2)
    outputs = []
    for _ in range(2):
        graph.attempt(graph.site)
        outputs += [graph.value] * (graph.value not in ("x", *outputs))
        graph.attempt(graph.pick(graph.by_reshape, graph.by_slice))
    if not outputs:
        return None
    expected = run(unoptimised(graph.model(outputs).SerializeToString()), graph.feeds)
    source = saved(graph.with_stale_shapes(outputs), folder / "stale.onnx")
    # onnxruntime's optimiser puts a -1 into reshapes, which then fail on an empty tensor.
    ways = {
        unoptimised: [unoptimised],
        onnxruntime.InferenceSession: sessions * (not graph.was_empty),
    }
    starts = []
    for stock, ours in ways.items():
        with contextlib.suppress(Exception):
            assert_close(run(stock(source), graph.feeds), expected)
            starts += ours
    if not starts:
        return None
    report = opgraft.rewrite(source, folder / "out.onnx", policy="always")
    for start in starts:
        results = run(start(folder / "out.onnx"), graph.feeds)
        for ours, theirs in zip(results, expected, strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-5, strict=True)
    return report.fused.total()


if __name__ == "__main__":
    onnxruntime.set_default_logger_severity(4)
    sizes = sites = 0
    for seed in range(*map(int, sys.argv[1:3])):
        with tempfile.TemporaryDirectory() as folder:
            try:
                sizes += check_inference(seed) or 0
                sites += check_rewrite(seed, Path(folder)) or 0
            except Exception as error:
                print(seed, repr(error)[:300], flush=True)
    print(f"{sizes} sizes were real, and {sites} sites right")
