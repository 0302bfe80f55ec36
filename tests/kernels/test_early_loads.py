"""The steps that are loaded before the wait, and rows that several workgroups share."""

import inspect
from unittest import mock

import pytest
import torch
from attentions import cache_argument, decoder, prefilled
from descriptors import extending
from devices import TRITON_DEVICE, needs_gpu
from grafting import run_compiled
from launching import planned, run_expansion, run_planned
from replaying import separate_calls
from torch._inductor.utils import run_and_get_code

import opgraft
from opgraft.hosts.fx import importer
from opgraft.integrations.torch_compile import direct_calls
from opgraft.ir.fused.epilogue import Step
from opgraft.ir.fused.linear import GatedMlp, GatedMlpAttrs, Layer, Linear, LinearAttrs
from opgraft.ir.fused.norm import NormAttrs
from opgraft.targets.catalog import load_target

PLAIN, NORM = Layer("fp32", "out_in"), NormAttrs("bf16", 0.0, weight=True)
ADDING = Layer("fp32", "out_in", epilogue=(Step("add", "fp32"),))
STREAMED = {"preferences.register_bytes": 0}
"""Small weights then take the kernels of large ones."""


def small_integers(*shape):
    return torch.randint(-4, 5, shape, device=TRITON_DEVICE).bfloat16()


def case(name, tokens, width):
    """All sums are exact: the activation's mean square is 4, and the rest are small integers."""
    x = small_integers(tokens, width).ge(0).bfloat16() * 4 - 2
    scale, weights = small_integers(width), [small_integers(9, width) for _ in range(2)]
    return {
        "adding": (Linear, LinearAttrs((ADDING,)), [x, weights[0], small_integers(tokens, 9)]),
        "normed": (Linear, LinearAttrs((PLAIN, PLAIN), NORM), [x, scale, *weights]),
        "gated": (
            GatedMlp,
            GatedMlpAttrs((PLAIN, PLAIN), NORM, dtype="fp32"),
            [x, scale, *weights],
        ),
    }[name]


def assert_exact(op, kind, attrs, tensors):
    expected = run_expansion(kind, attrs, tensors)
    torch.testing.assert_close(run_planned(op, tensors), expected, rtol=0, atol=0)


@pytest.mark.parametrize("width", [1024, 1152, 2304, 5000, 6912])
@pytest.mark.parametrize(
    ("name", "tokens"), [("adding", 1), ("adding", 2), ("normed", 1), ("gated", 1)]
)
def test_early_steps_are_counted_once(tmp_path, name, tokens, width):
    op_case = case(name, tokens, width)
    changes = {"limits.compute_units": 1, **STREAMED}
    op = planned(*op_case, load_target(extending(tmp_path, "h100", changes)))
    assert bool(op.schedule.variants[0].params["early_load"]) == (tokens * width < 10000)
    assert_exact(op, *op_case)


@pytest.mark.parametrize(("tokens", "width"), [(5, 2100), (5, 4096), (37, 2100)])
@pytest.mark.parametrize("name", ["adding", "normed", "gated"])
def test_long_rows_are_split_and_finished_once(tmp_path, name, tokens, width):
    op_case = case(name, tokens, width)
    op = planned(*op_case, load_target(extending(tmp_path, "h100", STREAMED)))
    assert op.schedule.variants[0].params["split_k"] > 1
    assert_exact(op, *op_case)


@needs_gpu
@pytest.mark.parametrize("batch", [1, 4])
def test_a_whole_decode_step_has_the_same_bits_without_dependent_launch(tmp_path, batch):
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "initializer_range": 0.03}
    model = decoder("qwen3", torch.bfloat16, "cuda", head_dim=128, num_attention_heads=8, **sizes)
    ids = torch.randint(1, 99, (batch, 150), device="cuda")

    def logits(target):
        torch.compiler.reset()
        cache, mask = prefilled(model, ids, 256)
        options = {"target": target, "mode": "reduce-overhead", "strict": True}
        step = torch.compile(model, backend="opgraft", options=options)
        tokens = ids.T[:50, :, None].contiguous()
        with_cache = cache_argument(model, cache)
        result = torch.stack([step(t, mask, **with_cache).logits.clone() for t in tokens])
        assert opgraft.reports()[-1].fused["linear"]
        return result

    plain = extending(tmp_path, "h100", {"limits.dependent_launch": False})
    assert torch.equal(logits("h100"), logits(plain))


@needs_gpu
def test_a_weight_that_was_just_written_is_read_whole():
    """By the call before it in the same graph, and by the last call of the graph before."""

    def chain(x, first, tall, second):
        hidden = x @ first.T
        weight = (tall @ first.T).to(x.dtype)
        second.copy_(weight)
        return hidden @ first.T @ second.T

    def read(x, weight):
        return x @ weight.T @ weight.T

    x, second = small_integers(1, 2048), small_integers(2048, 2048)
    first = torch.eye(2048, device="cuda").bfloat16()
    for _ in range(10):
        tall = first[torch.randperm(2048)]
        result, _ = run_compiled(chain, x, first, tall, second)
        twice, _ = run_compiled(read, x, second)
        assert torch.equal(result, x @ tall.T)
        assert torch.equal(twice, result @ tall.T)
    assert [bool(report.fused["linear"]) for report in opgraft.reports()[-2:]] == [True, True]


@pytest.mark.parametrize(("stream", "early"), [(None, 2), (1, 0)])
def test_no_weight_is_loaded_early_in_a_graph_with_streams(stream, early):
    """Dynamo marks nodes so for a `with stream` block, which only a GPU can trace."""

    def has_streams(graph):
        next(node for node in graph.nodes if "opgraft" in str(node.target)).meta["custom"] = {
            "stream": stream
        }
        return importer.has_streams(graph)

    layers = torch.nn.Sequential(*(torch.nn.Linear(8, 8, bias=False) for _ in range(3)))
    compiled = torch.compile(layers, backend="opgraft", options={"policy": "always"})
    with mock.patch.object(direct_calls, "has_streams", has_streams), separate_calls():
        _, (code,) = run_and_get_code(compiled, torch.ones(1, 8))
    assert (code.count("'linear immutable"), code.count("'linear mutable")) == (early, 3 - early)


def test_we_know_whether_this_torch_copies_a_misaligned_weight_late():
    """If Inductor renames this, check that it still does."""
    defers = "_defers_input_alignment" in inspect.getsource(torch._inductor.graph)
    assert defers == direct_calls._ALIGNS_LATE


@needs_gpu
def test_a_weight_that_was_just_written_on_a_second_stream_is_read_whole():
    def layers(x, first, second):
        hidden = x @ first.T @ first.T
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            late = hidden @ second.T @ second.T
        torch.cuda.current_stream().wait_stream(side)
        return late

    side, x = torch.cuda.Stream(), small_integers(1, 2048)
    first = torch.eye(2048, device="cuda").bfloat16()
    second, options = first.clone(), {"policy": "always", "strict": True}
    compiled = torch.compile(layers, backend="opgraft", options=options)
    _, codes = run_and_get_code(compiled, x, first, second)
    assert "".join(codes).count("opgraft['linear") == 4
    assert not any("'linear immutable" in code for code in codes if code.count("opgraft['") == 4)
    for _ in range(50):
        shuffled = first[torch.randperm(2048)]
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            # Our own kernel lets the next one start before it has written all of this.
            second = opgraft.functional.linear(shuffled, first)
        torch.cuda.current_stream().wait_stream(side)
        assert torch.equal(compiled(x, first, second), x @ shuffled.T @ shuffled.T)
