"""Builds small ONNX models, rewrites them, and runs them with and without our library."""

import json
from collections import Counter
from functools import partial
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper

import opgraft
from opgraft.verify.onnx.sessions import run

BF16 = ml_dtypes.bfloat16
NUMPY = {"bf16": BF16, "fp16": np.float16, "fp32": np.float32}


def normal(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def weight(*shape, dtype=np.float32, exact_in=BF16, seed=1):
    """By default, fp32 values from a bf16 checkpoint."""
    return (normal(*shape, seed=seed) / 8).astype(exact_in).astype(dtype)


def model_of(text, *, opset=18, ir_version=10, **weights):
    """`text` is a graph, and any functions, in ONNX's own syntax."""
    imports = f'"" : {opset}' + "".join(
        f', "{domain}" : 1' for domain in ("com.microsoft", "local") if f"{domain}." in text
    )
    model = onnx.parser.parse_model(f"<ir_version: {ir_version}, opset_import: [{imports}]> {text}")
    model.graph.initializer.extend(numpy_helper.from_array(a, name) for name, a in weights.items())
    return model


def layer(inputs=48, outputs=40, **options):
    text = f"g (float[N, {inputs}] x) => (float[N, {outputs}] y) {{ y = MatMul(x, w) }}"
    return model_of(text, **{"w": weight(inputs, outputs), **options})


def saved(model, path, *, external=False):
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    onnx.save(copy, path, save_as_external_data=external, location=f"{path.name}_data")
    return path


def unoptimised(path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(path, options)


def without_bodies(path, options=None):
    """A session in which only our kernels could run the grafted nodes."""
    model = onnx.load(path)
    for function in [f for f in model.functions if f.domain == "opgraft"]:
        model.functions.remove(function)
    return opgraft.inference_session(model.SerializeToString(), options)


def grafted_nodes(graph):
    for node in graph.node:
        yield from [node] * (node.domain == "opgraft")
        for attribute in node.attribute:
            yield from grafted_nodes(attribute.g)


def with_and_without_library(path, *all_feeds):
    """For each of `all_feeds`, the results of our kernels and those of the function bodies.

    Between them, the feeds must reach every grafted node.
    """
    options = onnxruntime.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(path)
    sessions = opgraft.inference_session(path, options), onnxruntime.InferenceSession(path)
    results = [[run(session, feeds) for session in sessions] for feeds in all_feeds]
    events = json.loads(Path(sessions[0].end_profiling()).read_text("utf-8"))
    ours = Counter(node.op_type for node in grafted_nodes(onnx.load(path).graph))
    nodes = {
        (e["name"], e["args"]["node_index"], e["args"]["op_name"])
        for e in events
        if e["cat"] == "Node"
    }
    missing = ours - Counter(op_type for *_, op_type in nodes)
    assert not missing, f"these did not run as our kernels: {missing}"
    return results


def rewritten(source, fused, **options):
    """Asserts what holds of every rewrite. Returns the new file and the report."""
    options = {"policy": "always", **options}
    once, twice = (source.with_suffix(f".{name}.onnx") for name in ("once", "twice"))
    report = opgraft.rewrite(source, once, **options)
    assert fused is None or report.fused == fused, str(report)
    before, after = (onnx.load(path) for path in (source, once))
    # onnxruntime's own norm is in the default domain, where the checker does not know it.
    if "SimplifiedLayerNormalization" not in {node.op_type for node in after.graph.node}:
        onnx.checker.check_model(once, full_check=True)
    assert before.graph.output == after.graph.output
    assert before.graph.input == after.graph.input or before.ir_version < 4
    assert not opgraft.rewrite(once, twice, **options).fused
    assert onnx.load(twice) == after
    return once, report


def assert_close(results, expected):
    """Within rounding, far below what a wrong epsilon or the other GELU would give."""
    for ours, theirs in zip(results, expected, strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        if ours.dtype.kind == "i":
            np.testing.assert_array_equal(ours, theirs)
            continue
        tolerance = {2: float(ml_dtypes.finfo(ours.dtype).eps), 4: 2e-6}[ours.dtype.itemsize]
        ours, theirs = ours.astype(np.float64), theirs.astype(np.float64)
        assert np.linalg.norm(ours - theirs) <= tolerance * np.linalg.norm(theirs)


def assert_same_answers(folder, model, fused, *all_feeds, reference=None, **options):
    """The reference is the source in onnxruntime, unoptimised, unless a function is given."""
    source = saved(model, folder / "model.onnx")
    path, report = rewritten(source, fused, **options)
    reference = reference or partial(run, unoptimised(source))
    assert all_feeds
    for feeds, both in zip(all_feeds, with_and_without_library(path, *all_feeds), strict=True):
        for results in both:
            assert_close(results, reference(feeds))
    return onnx.load(path), report


def op_types(model):
    """Of the main graph. Ours lose their digest."""
    return [node.op_type.split("_")[0] for node in model.graph.node if node.op_type != "Constant"]


def stored_bytes(model):
    return sum(numpy_helper.to_array(tensor).nbytes for tensor in model.graph.initializer)
