"""Each expected figure is worked out by hand, node by node."""

import json
from collections import defaultdict

import msgspec
import pytest
import torch
import torch.nn.functional as F
from grafting import run_compiled
from onnx_graphs import layer, model_of, saved, weight
from torch._dynamo.utils import counters
from xdsl.dialects.builtin import ModuleOp

import opgraft
from opgraft.ir import core
from opgraft.ir.fused import FusedOp
from opgraft.ir.host import Facts
from opgraft.ir.module import ops_of
from opgraft.ir.schedule import Schedule
from opgraft.ir.types import TensorType
from opgraft.passes.draft import Draft, Match
from opgraft.report import Report, merged, recorder
from opgraft.report.figures import Listing, Traffic, Work
from opgraft.targets.catalog import load_target


def bf16(*shape):
    return torch.randn(shape, dtype=torch.bfloat16)


def only_call(report):
    (graph,) = report.graphs
    assert graph.failures == []
    (call,) = graph.calls
    return call


def norm(x, scale):
    wide = x.float()
    return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype) * scale


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_norm_is_eight_kernels_before_and_one_after(dynamic):
    report = opgraft.explain(norm, bf16(3, 64), bf16(64), policy="always", dynamic=dynamic)
    narrow, wide, column, scale = 3 * 64 * 2, 3 * 64 * 4, 3 * 4, 64 * 2
    nodes = {
        "widen": narrow + wide,
        "square": wide + wide,
        "mean": wide + column,
        "add": column + column,
        "rsqrt": column + column,
        "normalise": wide + column + wide,
        "round": wide + narrow,
        "scale": narrow + scale + narrow,
    }
    call, (graph,) = only_call(report), report.graphs
    assert call.before == Traffic(8, sum(nodes.values()))
    assert call.after == Traffic(1, narrow + scale + narrow)
    assert call.work.operations == 4 * 3 * 64 + 2 * 3
    assert set(graph.traced_sizes.values()) == ({3, 64} if dynamic else set())
    assert graph.assumed_dims == []


@pytest.mark.parametrize("disable", [[], ["linear"]])
def test_views_are_free_and_a_site_that_is_left_saves_nothing(disable):
    def half_a_layer(x, both):
        return F.linear(x.reshape(2, 64), both[:32])

    inputs = bf16(128), bf16(64, 64)
    report = opgraft.explain(half_a_layer, *inputs, target="h100", policy="always", disable=disable)
    call, moved = only_call(report), 2 * (2 * 64 + 32 * 64 + 2 * 32)
    assert report.fused.total() == (not disable)
    assert call.before == call.after == Traffic(1, moved)
    assert call.work == Work(moved, 2 * 2 * 64 * 32, suits_matrix_units=True, weights=2 * 64 * 32)
    assert report.graphs[0].roof.floor(call.work).least_us == pytest.approx(moved / 3352e3)


def test_a_cache_is_read_whole_and_written_in_part():
    def step(query, key, value, position, keys, values):
        keys[:, :, position], values[:, :, position] = key, value
        return F.scaled_dot_product_attention(query, keys, values)

    inputs = *(bf16(1, 2, 1, 32) for _ in "qkv"), torch.tensor([5])
    caches = bf16(1, 2, 1024, 32), bf16(1, 2, 1024, 32)
    report = opgraft.explain(step, *inputs, *caches, target="h100", policy="always")
    call, row, cache = only_call(report), 2 * 32 * 2, 2 * 1024 * 32 * 2
    assert call.before == Traffic(3, 2 * (row + 8 + row) + (row + 2 * cache + row))
    # A second kernel adds up the slices of so long a cache.
    assert report.sites[0].schedule.variants[0].params["split_k"] > 1
    assert call.after == Traffic(2, (3 * row + 8 + 2 * cache) + 3 * row)
    assert call.work.operations == 2 * (2 * 1024 * 32) * 2


def test_a_packed_weight_counts_as_it_is_stored(tmp_path):
    source = saved(layer(inputs=48, outputs=40), tmp_path / "model.onnx")
    report = opgraft.rewrite(source, tmp_path / "fast.onnx", policy="always")
    call, activations = only_call(report), 4 * (48 + 40)
    assert call.before == Traffic(1, 4 * 48 * 40 + activations)
    assert call.after == Traffic(1, 2 * 48 * 64 + activations)  # Two panels of 32 channels.
    assert report.graphs[0].assumed_dims == ["N"]


def test_an_onnx_node_is_one_kernel_and_a_folded_one_is_none(tmp_path):
    text = """g (float[2, 48] x) => (float[2, 32] y) {
        wide = Cast <to = 1> (w)
        sums = Gemm <transB = 1> (x, wide, b)
        y = Relu(sums)
    }"""
    model = model_of(text, w=weight(32, 48, dtype="float16"), b=weight(32))
    report = opgraft.explain(saved(model, tmp_path / "model.onnx"), policy="always")
    gemm, relu = 4 * (2 * 48 + 32 * 48 + 32 + 2 * 32), 4 * 2 * (2 * 32)
    assert only_call(report).before == Traffic(2, gemm + relu)


class Blend(FusedOp):
    name = "fused.blend"

    @staticmethod
    def operand_roles(attrs):
        return {"signal": "activation", "gain": "weight"}

    @classmethod
    def result_shapes(cls, attrs, shapes):
        return {"blended": (shapes[0], "fp32")}

    def check_shapes(self, types):
        self.require(types["gain"].rank == 1, "takes a vector")

    def expand(self, build):
        signal, gain = self.operands
        return [build.add(build.mul(signal, gain), signal)]

    def describe(self):
        return "a blend"


def recorded_blend():
    signal, gain = (core.Input.of((), [TensorType.of(s, "fp32")]) for s in ((4, 8), (8,)))
    product = core.Mul.of([signal.result, gain.result], [signal.type])
    total = core.Add.of([product.result, signal.result], [signal.type])
    for index, op in enumerate(ops := [signal, gain, product, total]):
        op.host = ((f"node{index}",),)
    module = ModuleOp([*ops, core.Output.of([total.result], ())])
    recording = recorder.Recorder(Facts(), load_target("h100"))
    recording.imported(module)
    with Draft() as draft:
        blend = draft.add(Match(Blend, None, [signal.result, gain.result], [total.result]))
        draft.commit(blend.results, [total.result])
    blend.remarks = blend.site_remarks()
    blend.schedule = Schedule("host", ())
    recording.lowered(module, defaultdict(float))
    assert [use.operation for use in signal.result.uses] == [blend] == ops_of(module)[2:3]
    return recording.grafted(module)


def test_an_unknown_pattern_is_counted_from_its_expansion():
    (call,), matrix, vector = recorded_blend().calls, 4 * 8 * 4, 8 * 4
    assert call.before == Traffic(2, (2 * matrix + vector) + 3 * matrix)
    assert call.after == Traffic(1, 2 * matrix + vector)
    assert call.work == Work(2 * matrix + vector, 2 * 4 * 8, False, weights=vector)


def test_an_expansion_that_fails_leaves_the_graph_as_it_was(monkeypatch):
    monkeypatch.setattr(Blend, "expand", lambda self, build: build.mul(*self.operands).missing)
    graph = recorded_blend()
    assert graph.calls == [] and "A blend could not be counted" in graph.failures[0]


@pytest.mark.parametrize("part", ["Snapshot", "HostNodes", "FusedCalls.work", "Listing.packed"])
def test_a_fault_in_the_figures_does_not_cost_the_graft(part, tmp_path, monkeypatch):
    monkeypatch.setattr(f"opgraft.report.recorder.{part}", lambda *_: 1 / 0)
    source = saved(layer(), tmp_path / "model.onnx")
    report = opgraft.rewrite(source, tmp_path / "fast.onnx", policy="always")
    assert report.fused == {"linear": 1} and "ZeroDivisionError" in report.to_html()


def test_a_cache_hit_has_the_same_page():
    call = lambda x, w: F.linear(x, w), bf16(1, 64), bf16(32, 64)
    _, first = run_compiled(*call)
    torch.compiler.reset()
    hits = counters["inductor"]["fxgraph_cache_hit"]
    _, second = run_compiled(*call)
    assert counters["inductor"]["fxgraph_cache_hit"] == hits + 1
    assert second.graphs == first.graphs and "core.matmul" in second.to_html()


def test_the_ir_stays_out_of_text_and_json(tmp_path):
    report = opgraft.explain(saved(layer(), tmp_path / "model.onnx"), policy="always")
    assert any("fused.linear" in line for line in Listing.unpacked(report.graphs[0].ir).after)
    assert repr(report) == repr(report.without_ir()) and "core." not in f"{report} {report!r}"
    fields = json.loads(report.to_json())
    assert fields["format"] == 1 and "ir" not in fields["graphs"][0]
    assert msgspec.convert(fields, Report) == report.without_ir()
    del fields["graphs"]
    assert msgspec.convert(fields, Report).sites == report.sites


def test_merged_calls_keep_their_own_sites(tmp_path):
    paths = (saved(layer(outputs=n), tmp_path / f"{n}.onnx") for n in (32, 96))
    report = merged(map(opgraft.explain, paths), "host", "profitable", [])
    assert [call.sites for graph in report.graphs for call in graph.calls] == [(0,), (1,)]
