"""Each kernel on odd views, sizes and values. The reference is its expansion in float64."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from devices import device_of, needs_gpu
from filelock import FileLock
from launching import planned, run_expansion, run_kernel
from onnx_graphs import model_of, run, saved

import opgraft
from opgraft.ir.fused.epilogue import Step
from opgraft.ir.fused.linear import (
    GatedMlp,
    GatedMlpAttrs,
    Layer,
    Linear,
    LinearAttrs,
    Router,
    RouterAttrs,
)
from opgraft.ir.fused.norm import NormAttrs, RmsNorm
from opgraft.ir.fused.pointwise_conv import PointwiseConv, PointwiseConvAttrs
from opgraft.ir.fused.rope import Rope, RopeAttrs, Rotated
from opgraft.targets.detect_cpu import cpu_features
from opgraft.verify.compare import compare, site_tolerance
from opgraft.verify.torch.float64 import array_of, call_in_float64

LAYER, NORM = Layer("bf16", "out_in"), NormAttrs("bf16", 1e-6, weight=True)
GATE = Layer("bf16", "out_in", epilogue=(Step("silu", "bf16"),))
OPS = {
    "linear": (Linear, LinearAttrs((LAYER,)), lambda x, w: [x, w]),
    "router": (Router, RouterAttrs((Layer("fp32", "out_in"),)), lambda x, w: [x, w]),
    "gated_mlp": (
        GatedMlp,
        GatedMlpAttrs((GATE, LAYER), NORM, dtype="bf16"),
        lambda x, w: [x, w[-1], w, w],
    ),
    "rms_norm": (RmsNorm, NORM, lambda x, w: [x, w[-1]]),
    "rope": (Rope, RopeAttrs((Rotated("bf16"),), 8), lambda x, w: [x, x[:, :8], w[-1, :8]]),
    "pointwise_conv": (
        PointwiseConv,
        PointwiseConvAttrs("bf16"),
        lambda x, w: [x.T[None], w[..., None]],
    ),
}
"""Each with its operands, from rows `x` and a weight `w` of the same width."""

# Vectors wider than the CPU's own take three times as long to compile.
CPU = "x86-avx512" if "avx512f" in cpu_features() else "x86-avx2"
on_each_op = pytest.mark.parametrize("op", OPS)
on_each_target = pytest.mark.parametrize("target", [CPU, "h100"])
LARGE = [pytest.param("h100", marks=needs_gpu), CPU]


@pytest.fixture
def gigabytes(tmp_path_factory):
    """One such test at a time among all workers, each of which gives its memory back."""
    with FileLock(tmp_path_factory.getbasetemp().parent / "gigabytes.lock"):
        yield
        torch.cuda.empty_cache()


def matrix(target, rows, width=48):
    return torch.randn(rows, width, device=device_of(target)).bfloat16()


def by_rows(op, result):
    return result[0].T if op == "pointwise_conv" else result


def checked(op, target, x, w):
    """Returns the kernel's result, with a row for each of `x`."""
    kind, attrs, operands = OPS[op]
    tensors = operands(x, w)
    (result,), (plain,) = (
        run_kernel(kind, attrs, tensors, target),
        run_expansion(kind, attrs, tensors),
    )
    (exact,) = run_expansion(kind, attrs, tensors, call_in_float64)
    tolerance = site_tolerance(x.shape[1], on_matrix_units=x.is_cuda and op == "router")
    assert not compare(op, *map(array_of, (result, plain, exact)), tolerance).fault
    return by_rows(op, result)


VIEWS = {
    "transposed": lambda t: t.T.contiguous().T,
    "expanded rows": lambda t: t[:1].expand_as(t),
    "expanded columns": lambda t: t[:, :1].expand_as(t),
    "one element off": lambda t: torch.cat([t.new_zeros(1), t.flatten()])[1:].view_as(t),
    "stepped": lambda t: t.repeat(2, 3)[::2, 1::3],
}


@on_each_op
@on_each_target
@pytest.mark.parametrize("view", VIEWS)
def test_any_view_even_of_one_row(op, target, view):
    for rows in (1, 5):
        checked(op, target, *(VIEWS[view](matrix(target, count)) for count in (rows, 19)))


@on_each_op
@on_each_target
def test_sizes_around_each_block_and_each_switch_of_variant(op, target):
    w = matrix(target, 33, 65)
    none = [0] * (op != "pointwise_conv")  # torch has no convolution of no pixels.
    for rows in (*none, 1, 2, 3, 4, 5, 8, 9, 16, 17, 32, 33, 64, 65, 129):
        assert len(checked(op, target, matrix(target, rows, 65), w)) == rows


@on_each_target
@pytest.mark.parametrize(("op", "width"), [("rope", 8192), ("rms_norm", 65537), ("router", 8193)])
def test_the_widest_rows(op, target, width):
    checked(op, target, matrix(target, 5, width), matrix(target, 3, width))


@on_each_op
@pytest.mark.parametrize("target", LARGE)
def test_more_tiles_than_a_grid_has_along_its_second_axis(op, target):
    rows = 65536 * (1 if target != "h100" else 129) + 1
    kind, attrs, operands = OPS[op]
    x, w = matrix(target, rows, 16), matrix(target, 3, 16)
    result = by_rows(op, *run_kernel(kind, attrs, operands(x, w), target))
    torch.testing.assert_close(result[-300:], checked(op, target, x[-300:], w))
    assert result.isfinite().all()


@on_each_op
@pytest.mark.parametrize("target", LARGE)
def test_operands_with_offsets_past_two_to_the_31(op, target, gigabytes):
    """Only the pages that are written take memory on a CPU."""
    wide = torch.empty(33, 2**26, dtype=torch.bfloat16, device=device_of(target))
    w = wide[:, :48].normal_()
    for x in (w[-1:], w[::32], w):
        checked(op, target, x, w)
        checked(op, target, w[:, : len(x)].T, w.T)


@on_each_op
@pytest.mark.parametrize("target", [LARGE[0], pytest.param(LARGE[1], marks=pytest.mark.exhaustive)])
def test_results_with_offsets_past_two_to_the_31(op, target, gigabytes):
    kind, attrs, operands = OPS[op]
    width = 2048 if op in ("rms_norm", "rope") else 16
    row, w = matrix(target, 1, width), matrix(target, 2048, width)
    tensors = operands(row.expand(2**20 + 3, -1), w)
    spec = planned(kind, attrs, tensors, target).spec()
    result = by_rows(op, *getattr(torch.ops.opgraft, op)(tensors, spec))
    expected = checked(op, target, row.expand(300, -1), w)[0]
    torch.testing.assert_close(result[-1], expected)
    assert all((part == result[-1]).all() for part in result.split(2**16))


@pytest.mark.exhaustive
def test_an_onnx_result_past_two_to_the_31(tmp_path, gigabytes):
    text = "g (float16[N, 16] x) => (float16[N, 2048] y) { y = MatMul(x, w) }"
    source = saved(model_of(text, w=np.ones((16, 2048), np.float16)), tmp_path / "model.onnx")
    assert opgraft.rewrite(source, tmp_path / "out.onnx", policy="always").fused == {"linear": 1}
    x = (np.arange(2**20 + 3) % 7).astype(np.float16)[:, None].repeat(16, 1)
    (result,) = run(opgraft.inference_session(tmp_path / "out.onnx"), {"x": x})
    assert (result[:, [0, -1]] == 16 * x[:, :2]).all()


@on_each_op
@on_each_target
@pytest.mark.parametrize("rows", [2, 20])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_nan_and_infinity_stay_in_their_row(op, target, rows, value):
    x, w = matrix(target, rows), matrix(target, 19)
    clean = checked(op, target, x, w)
    x[1, 3] = value
    result, others = checked(op, target, x, w), torch.arange(rows) != 1
    assert torch.equal(result[others], clean[others]) and not result[1].isfinite().all()


def launches_and_results(op, target):
    """For two inputs. A router splits rows as long as these, and so needs scratch memory."""
    kind, attrs, operands = OPS[op]
    w = matrix(target, 40, 4096)
    calls = [operands(matrix(target, 16, 4096), w) for _ in range(2)]
    spec, launch = planned(kind, attrs, calls[0], target).spec(), getattr(torch.ops.opgraft, op)
    launches = [lambda tensors=tensors: launch(tensors, spec)[0] for tensors in calls]
    return launches, [launch() for launch in launches]


@on_each_op
def test_concurrent_calls_share_nothing(op):
    launches, expected = launches_and_results(op, CPU)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda launch: launch(), launches * 30))
    assert all(map(torch.equal, results, expected * 30))


@needs_gpu
@on_each_op
def test_two_streams_replay_their_graphs_at_once(op):
    launches, expected = launches_and_results(op, "h100")
    graphs, results = [torch.cuda.CUDAGraph() for _ in launches], []
    for graph, launch in zip(graphs, launches, strict=True):
        with torch.cuda.graph(graph):  # A host sync would fail here.
            results.append(launch())
    streams, matches = [torch.cuda.Stream() for _ in graphs], []
    torch.cuda.synchronize()
    for _ in range(30):
        for stream, graph, result, right in zip(streams, graphs, results, expected, strict=True):
            with torch.cuda.stream(stream):
                result.fill_(torch.nan)
                graph.replay()
                matches.append((result == right).all())
    torch.cuda.synchronize()
    assert all(matches)
