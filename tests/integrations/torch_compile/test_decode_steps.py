"""Decode steps through the real backend, where caches are written in place."""

import copy

import pytest
import torch
import torch.nn.functional as F
from attentions import cache_argument, decoder, operands, prefilled, repeated, sdpa
from devices import DEVICES
from grafting import assert_as_accurate_as_eager, run_compiled
from replaying import native_calls, separate_calls
from torch._inductor.utils import run_and_get_code

import opgraft
from opgraft.testing import assert_equivalent
from opgraft.verify.torch.float64 import call_in_float64

PROMPTS = [[0, 0, 11, 57, 8], [90, 41, 7, 33, 20]]
STRICT = {"policy": "always", "strict": True}


def steps_of(forward, model, count, tokens=1):
    ids = torch.tensor(PROMPTS, device=model.device)
    cache, mask = prefilled(model, ids)
    logits = [
        forward(ids[:, -tokens:] + step, mask, **cache_argument(model, cache)).logits.clone()
        for step in range(count)
    ]
    return logits, [(layer.keys, layer.values) for layer in cache.layers]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("family", "changes", "tokens"),
    [
        ("qwen3", {}, 1),
        pytest.param("llama", {"attention": "eager"}, 3, marks=pytest.mark.exhaustive),
        ("gemma3_text", {"sliding_window": 7, "layer_types": ["sliding_attention"] * 2}, 1),
    ],
)
def test_steps_and_caches_are_those_of_eager(family, changes, tokens, device):
    """Gemma's window fills on the way."""
    model, known = decoder(family, device=device, **changes), len(opgraft.reports())
    compiled = torch.compile(model, backend="opgraft", options=STRICT, fullgraph=True)
    torch.testing.assert_close(*(steps_of(run, model, 4, tokens) for run in (compiled, model)))
    assert {report.fused["decode_attention"] for report in opgraft.reports()[known:]} == {2}


@pytest.mark.parametrize("device", DEVICES)
def test_a_layer_is_five_calls_and_copies_no_cache(device):
    model = decoder("llama", torch.bfloat16, device)
    ids = torch.tensor(PROMPTS[1:], device=device)
    cache, mask = prefilled(model, ids)
    compiled = torch.compile(model, backend="opgraft", options=STRICT)
    with native_calls() as replays:
        _, (code,) = run_and_get_code(compiled, ids[:, -1:], mask, **cache_argument(model, cache))
    assert opgraft.reports()[-1].launches == 2 * 5 + 1
    if device == "cpu":
        assert [*map(len, replays)] == [11] and "opgraft['Replay_in_place" in code
    else:
        assert code.count("opgraft['decode_attention_in_place") == 2
    assert f"empty_strided_{device}({tuple(cache.layers[0].keys.shape)}" not in code
    assert [int(layer.cumulative_length) for layer in cache.layers] == [6, 6]


def old_cache_read_later(query, key, value, keys, values, position, sees):
    before = keys.clone()
    attended = sdpa(query, key, value, keys, values, position, sees)
    return attended, before * attended.sum()


def caches_kept(query, key, value, keys, values, position, sees):
    return sdpa(query, key, value, keys.clone(), values.clone(), position, sees)


def one_buffer(query, key, value, keys, values, position, sees):
    both = torch.stack((keys, values))
    keys, values = both[0].index_copy(2, position, key), both[1].index_copy(2, position, value)
    shared = repeated(keys, query), repeated(values, query)
    return F.scaled_dot_product_attention(query, *shared, sees), keys, values


def new_row_from_the_cache(query, key, value, keys, values, position, sees):
    return sdpa(query, keys[:, :, 4:7], value, keys, values, position, sees)


def cleared_afterwards(query, key, value, keys, values, position, sees):
    attended, kept = sdpa(query, key, value, keys, values, position, sees), values.clone()
    values.zero_()
    keys.copy_(keys.roll(1, 2))
    return attended, kept


def twice(*tensors):
    return sdpa(sdpa(*tensors), tensors[2], tensors[1], *tensors[3:])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "function",
    [
        old_cache_read_later,
        caches_kept,
        one_buffer,
        new_row_from_the_cache,
        cleared_afterwards,
        twice,
    ],
)
def test_nobody_can_tell_that_it_writes_in_place(function, device):
    tensors = operands(tokens=3, device=device)
    ours, theirs = copy.deepcopy(tensors), copy.deepcopy(tensors)
    # Each cache starts in the middle of its storage.
    ours[3:5] = [torch.stack((cache * 0, cache))[1] for cache in ours[3:5]]
    result, report = run_compiled(function, *ours)
    if function is new_row_from_the_cache:
        theirs[1] = theirs[3][:, :, 4:7].clone()
        function = sdpa
    torch.testing.assert_close((result, ours[3:]), (function(*theirs), theirs[3:]))
    assert report.fused["decode_attention"] == 1 + (function is twice)


@pytest.mark.parametrize("device", DEVICES)
def test_the_equivalence_checks_cover_it(device):
    model = decoder("qwen3", torch.bfloat16, device)
    ids = torch.tensor(PROMPTS, device=device)
    cache, mask = prefilled(model, ids)
    kwargs, expect = cache_argument(model, cache), {"decode_attention": 2}
    assert_equivalent(model, ids[:, -1:], mask, kwargs=kwargs, expect=expect)


@pytest.mark.parametrize("kernel", ["cudnn", "efficient"])
def test_the_reference_for_a_gpus_attention_is_float64(kernel):
    query, _, _, keys, values, _, sees = operands(tokens=3, dtype=torch.bfloat16)
    bias = torch.where(sees, 0, -torch.inf).bfloat16()
    target = getattr(torch.ops.aten, f"_scaled_dot_product_{kernel}_attention").default
    result, *_ = call_in_float64(target, query, keys, values, bias, False, scale=0.3)
    wide = (tensor.double() for tensor in (query, keys, values))
    exact = F.scaled_dot_product_attention(*wide, sees, scale=0.3, enable_gqa=True)
    torch.testing.assert_close(result, exact, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("device", DEVICES)
def test_weights_are_loaded_early_only_where_no_running_kernel_can_write_them(device):
    def chain(x, first, second, written, narrowed):
        written.mul_(2)
        for weight in (first, second, written, narrowed.to(x.dtype)):
            x = x @ weight.T
        return x

    x, *weights = (torch.randn(n, 64, device=device).bfloat16() for n in (1, 64, 64, 64))
    tensors = x, *weights, torch.randn(64, 64, device=device)
    compiled = torch.compile(chain, backend="opgraft", options=STRICT)
    parameters = [torch.nn.Parameter(tensor.clone(), False) for tensor in tensors]
    with separate_calls():
        result, (code,) = run_and_get_code(compiled, *parameters)
    calls = [line.split()[1] for line in code.split("extern_kernels.opgraft['")[1:]]
    assert calls == ["mutable", "immutable", *["mutable"] * (opgraft.reports()[-1].launches - 2)]
    assert len(calls) > 2
    assert_as_accurate_as_eager(result, chain, *tensors)
