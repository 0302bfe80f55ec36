import copy
import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from attentions import LENGTH, operands, repeated, scores_of, sdpa, write, written_out
from devices import device_of
from grafting import assert_as_accurate_as_eager, run_grafted
from torch._inductor.fx_passes import joint_graph

import opgraft


@pytest.fixture(autouse=True)
def _as_written():
    """Inductor would turn some into its own attention."""
    with torch._inductor.config.patch(pattern_matcher=False):
        yield


def with_caches(attention):
    def function(*tensors):
        return attention(*tensors), *(cache.clone() for cache in tensors[3:5])

    return function


def grafted(attention, tensors, **options):
    function = with_caches(attention)
    result, report = run_grafted(function, *copy.deepcopy(tensors), **options)
    assert_as_accurate_as_eager(result, function, *tensors)
    return report


def shared_by_torch(query, key, value, keys, values, position, sees):
    keys[:, :, position], values[:, :, position] = key, value
    return F.scaled_dot_product_attention(query, keys, values, sees, scale=0.4, enable_gqa=True)


def from_a_counter(query, key, value, keys, values, position, sees):
    steps = position[0] + torch.arange(query.shape[2])
    return sdpa(query, key, value, keys, values, steps, sees)


def unmasked(query, key, value, keys, values, position, sees):
    return sdpa(query, key, value, keys, values, position, None)


def biased(query, key, value, keys, values, position, sees):
    slopes = torch.arange(query.shape[1])[:, None, None] * torch.arange(LENGTH) / 32
    write(key, value, keys, values, position)
    bias = torch.where(sees, slopes, torch.finfo(torch.float32).min).to(query.dtype)
    return (bias + scores_of(query, keys)).softmax(-1) @ repeated(values, query)


def tokens_first(query, key, value, keys, values, position, sees):
    keys, values = (cache.transpose(1, 2).contiguous() for cache in (keys, values))
    keys[:, position], values[:, position] = key.transpose(1, 2), value.transpose(1, 2)
    keys, values = (repeated(cache.transpose(1, 2), query) for cache in (keys, values))
    return F.scaled_dot_product_attention(query, keys, values, sees)


def stacked_rows(query, key, value, keys, values, position, sees):
    write(key, value, keys, values, position)
    rows = query.reshape(*keys.shape[:2], -1, query.shape[-1])
    scores = (rows @ keys.mT).view(*query.shape[:-1], -1) * 0.25
    weights = scores.masked_fill(~sees, -math.inf).softmax(-1)
    return (weights.view(*rows.shape[:-1], -1) @ values).view(query.shape)


def with_sinks(query, key, value, keys, values, position, sees, axis=1):
    write(key, value, keys, values, position)
    scores = scores_of(query, keys).masked_fill(~sees, -math.inf)
    sinks = torch.arange(query.shape[axis], device=query.device).to(query.dtype) * 1.5 - 1
    sinks = sinks.view(-1, *[1] * (3 - axis)).expand(*scores.shape[:-1], 1)
    scores = torch.cat([scores, sinks], -1)
    weights = (scores - scores.max(-1, keepdim=True).values).softmax(-1)
    return weights[..., :-1] @ repeated(values, query)


def capped(query, key, value, keys, values, position, sees):
    write(key, value, keys, values, position)
    scores = (scores_of(query, keys) / -0.7).tanh() * -0.9
    return (scores + torch.where(sees, 0, -1e38)).to(query.dtype).softmax(-1) @ repeated(
        values, query
    )


def by_row(position, cache):
    return position + 3 * torch.arange(len(cache), device=cache.device)[:, None]


def at_each_rows_position(query, key, value, keys, values, position, sees):
    rows, places = torch.arange(len(keys))[:, None], by_row(position, keys)
    if len(position) == 1:
        rows, places = torch.arange(len(keys)), places[:, 0]
        keys[rows, :, places], values[rows, :, places] = key[:, :, 0], value[:, :, 0]
    else:
        keys[rows, :, places], values[rows, :, places] = key.transpose(1, 2), value.transpose(1, 2)
    return F.scaled_dot_product_attention(query, keys, values, enable_gqa=True)


def scattered(query, key, value, keys, values, position, sees):
    places = by_row(position, keys)
    for cache, new in ((keys, key), (values, value)):
        cache.scatter_(2, places[:, None, :, None].expand_as(new), new)
    return scores_of(query, keys).softmax(-1) @ repeated(values, query)


def only_read(query, key, value, keys, values, position, sees):
    return F.scaled_dot_product_attention(query, keys, values, sees, enable_gqa=True)


def only_read_and_written_out(query, key, value, keys, values, position, sees):
    return scores_of(query, keys).softmax(-1) @ repeated(values, query)


SPELLINGS = [
    *(sdpa, written_out, shared_by_torch, from_a_counter),
    *(unmasked, biased, tokens_first, stacked_rows, with_sinks),
    *(capped, at_each_rows_position, scattered, only_read, only_read_and_written_out),
]


@pytest.mark.parametrize("sizes", [{"batch": 1, "groups": 1}, {"tokens": 3}], ids=str)
@pytest.mark.parametrize("attention", SPELLINGS)
def test_each_spelling_is_grafted(attention, sizes):
    assert grafted(attention, operands(**sizes)).fused == {"decode_attention": 1}


def test_one_token_at_each_rows_own_position():
    assert grafted(at_each_rows_position, operands(batch=3)).fused == {"decode_attention": 1}


@pytest.mark.parametrize("target", ["host", "h100"])
def test_a_later_layer_reads_the_cache_that_an_earlier_one_wrote(target):
    def layers(query, *rest):
        return only_read(query + sdpa(query, *rest), *rest)

    # With fewer groups than heads in fp32, a GPU would take torch's math backend.
    groups = 4 if device_of(target) == "cuda" else 2
    report = grafted(layers, operands(groups=groups, device=device_of(target)), target=target)
    assert ["only read" in site.problem for site in report.sites if site.fused] == [False, True]


@pytest.mark.parametrize("tokens", [1, 3])
@pytest.mark.parametrize("groups", [1, 2])
def test_norms_over_all_heads_join_the_launch(tokens, groups):
    def attention(query, key, *rest):
        def normed(x):
            rows = x.transpose(1, 2).flatten(2)
            return _normed(rows, rest[-1][: rows.shape[-1]]).unflatten(2, (-1, 16)).transpose(1, 2)

        return sdpa(normed(query), normed(key), *rest[:-1])

    report = grafted(attention, [*operands(tokens=tokens, groups=groups), torch.randn(64)])
    assert (report.fused, report.launches) == ({"decode_attention": 1, "rms_norm": 2}, 1)


@pytest.mark.parametrize("attention", [sdpa, written_out, shared_by_torch, only_read, scattered])
def test_dynamic_batch_tokens_and_length(attention):
    def function(query, key, *rest):
        torch._check(query.shape[2] == key.shape[2])
        return with_caches(attention)(query, key, *rest)

    tensors = operands(3, tokens=5, dtype=torch.bfloat16)
    marked = copy.deepcopy(tensors)
    for tensor, axes in zip(marked, [[0, 2]] * 5 + [[0], [0, 2, 3]], strict=True):
        torch._dynamo.maybe_mark_dynamic(tensor, axes)
    result, report = run_grafted(function, *marked, dynamic=None)
    assert_as_accurate_as_eager(result, function, *tensors)
    assert report.fused == {"decode_attention": 1}
    assert "query bf16[s" in report.sites[0].problem


@pytest.mark.parametrize("target", ["host", "h100"])
def test_a_key_that_a_fill_hides_may_be_infinite(target):
    tensors = operands(device=device_of(target))
    tensors[3][:, :, 3], tensors[6][..., 3] = math.inf, False
    result, report = run_grafted(written_out, *copy.deepcopy(tensors), target=target)
    assert_as_accurate_as_eager(result, written_out, *tensors)
    assert report.fused == {"decode_attention": 1}


@pytest.mark.parametrize("target", ["host", "h100"])
@pytest.mark.parametrize("length", [LENGTH, 10 * LENGTH])
def test_a_sink_counts_once_and_takes_all_where_no_key_is_seen(target, length):
    tensors = operands(tokens=2, device=device_of(target))
    tensors[3:5] = (cache.repeat(1, 1, length // LENGTH, 1) for cache in tensors[3:5])
    tensors[6] = tensors[6].repeat(1, 1, 1, length // LENGTH)
    tensors[6][1, :, 0] = False
    assert grafted(with_sinks, tensors, target=target).fused == {"decode_attention": 1}


def test_a_sink_for_each_token_is_a_near_miss():
    (site,) = grafted(partial(with_sinks, axis=2), operands(tokens=4)).sites
    assert not site.fused and "one sink for each head" in site.reason


def test_a_cache_that_would_be_copied_is_left_by_default():
    def attention(query, key, value, keys, values, position, sees):
        keys, values = (
            keys[:, :, :9].index_copy(2, position, key),
            values[:, :, :9].index_copy(2, position, value),
        )
        return F.scaled_dot_product_attention(query, keys, values, sees[..., :9], enable_gqa=True)

    (site,) = grafted(attention, operands(), policy="profitable").sites
    assert not site.fused and "would be copied" in site.reason
    assert grafted(attention, operands()).fused == {"decode_attention": 1}


def _rotated(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat((-second, first), -1) * sin


def _normed(x, weight):
    return F.rms_norm(x, x.shape[-1:], weight, 1e-6)


@pytest.mark.parametrize("tokens", [1, 3])
@pytest.mark.parametrize("heads_first", [True, False])
def test_norms_and_rotations_join_the_launch(tokens, heads_first):
    def attention(query, key, *rest):
        *rest, cos, sin, weight = rest
        if heads_first:
            query, key = (_rotated(_normed(x, weight), cos, sin) for x in (query, key))
        else:
            query, key = (_normed(x.transpose(1, 2), weight) for x in (query, key))
            query, key = (_rotated(x, cos[:, None], sin[:, None]) for x in (query, key))
            query, key = query.transpose(1, 2), key.transpose(1, 2)
        return sdpa(query, key, *rest)

    tensors = [*operands(tokens=tokens), *torch.randn(2, tokens, 16).unbind(), torch.randn(16)]
    report = grafted(attention, tensors)
    assert (report.fused, report.launches) == ({"decode_attention": 1, "rope": 2, "rms_norm": 2}, 1)
    assert grafted(attention, tensors, disable="rope").fused["decode_attention"] == 1


def test_a_rotation_that_differs_between_heads_or_is_read_again_stays_apart():
    def by_head(query, key, *rest):
        return sdpa(_rotated(query, *rest[-2:]), _rotated(key, *rest[-2:]), *rest[:-2])

    def read_again(query, key, *rest):
        query = _rotated(query, rest[-1][0], rest[-2][0])
        return sdpa(query, _rotated(key, rest[-1][0], rest[-2][0]), *rest[:-2]) + query

    tensors = [*operands(groups=4), torch.randn(4, 1, 16), torch.randn(4, 1, 16)]
    for attention in (by_head, read_again):
        report = grafted(attention, tensors)
        assert (report.fused, report.launches) == ({"decode_attention": 1, "rope": 2}, 2)


def concatenated(query, key, value, keys, values, position, sees):
    keys, values = torch.cat((keys, key), 2), torch.cat((values, value), 2)
    return F.scaled_dot_product_attention(query, keys, values, enable_gqa=True)


def sliced(query, key, value, keys, values, position, sees):
    keys[:, :, 5:6], values[:, :, 5:6] = key, value
    return F.scaled_dot_product_attention(query, keys[:, :, :6], values[:, :, :6], enable_gqa=True)


def sliced_and_written_out(query, key, value, keys, values, position, sees):
    keys[:, :, 5:6], values[:, :, 5:6] = key, value
    return scores_of(query, keys[:, :, :6]).softmax(-1) @ repeated(values[:, :, :6], query)


def rounded_scores(query, key, value, keys, values, position, sees):
    write(key, value, keys, values, position)
    scores = scores_of(query, keys)
    return scores.bfloat16().to(scores.dtype).softmax(-1) @ repeated(values, query)


def added_to_the_cache(query, key, value, keys, values, position, sees):
    keys, values = keys.index_add(2, position, key), values.index_add(2, position, value)
    return F.scaled_dot_product_attention(query, keys, values, sees, enable_gqa=True)


def tiled_heads(query, key, value, keys, values, position, sees):
    write(key, value, keys, values, position)
    keys, values = (c[:, None].expand(-1, 2, -1, -1, -1).flatten(1, 2) for c in (keys, values))
    return F.scaled_dot_product_attention(query, keys, values, sees)


def capped_after_the_mask(query, key, value, keys, values, position, sees):
    write(key, value, keys, values, position)
    scores = scores_of(query, keys).masked_fill(~sees, -math.inf).tanh() * 5
    return scores.softmax(-1) @ repeated(values, query)


def rows_in_another_order(query, key, value, keys, values, position, sees):
    rows, places = torch.arange(len(keys)).flip(0)[:, None], by_row(position, keys)
    keys[rows, :, places], values[rows, :, places] = key.transpose(1, 2), value.transpose(1, 2)
    return F.scaled_dot_product_attention(query, keys, values, sees, enable_gqa=True)


def a_position_for_each_head(query, key, value, keys, values, position, sees):
    places = (position[:, None] + torch.arange(keys.shape[1])[:, None, None]).expand_as(key)
    keys, values = keys.scatter_(2, places, key), values.scatter_(2, places, value)
    return F.scaled_dot_product_attention(query, keys, values, sees, enable_gqa=True)


def softly_hidden(query, key, value, keys, values, position, sees):
    write(key, value, keys, values, position)
    return scores_of(query, keys).masked_fill(~sees, -2.0).softmax(-1) @ repeated(values, query)


def across_heads(query, key, value, keys, values, position, sees):
    write(key, value, keys, values, position)
    return scores_of(query, keys).softmax(1) @ repeated(values, query)


def weights_kept(query, key, value, keys, values, position, sees):
    write(key, value, keys, values, position)
    weights = scores_of(query, keys).masked_fill(~sees, -math.inf).softmax(-1)
    return weights @ repeated(values, query) + weights[..., :1]


def two_places(query, key, value, keys, values, position, sees):
    keys[:, :, position], values[:, :, position - 1] = key, value
    return F.scaled_dot_product_attention(query, keys, values, sees, enable_gqa=True)


def query_from_the_cache(query, key, value, keys, values, position, sees):
    write(key, value, keys, values, position)
    return F.scaled_dot_product_attention(query + keys.mean(), keys, values, sees, enable_gqa=True)


@pytest.mark.parametrize(
    ("attention", "reason"),
    [
        (concatenated, "grows by concatenation"),
        (sliced, "one tensor of positions"),
        (sliced_and_written_out, "one tensor of positions"),
        (added_to_the_cache, "one tensor of positions"),
        (rounded_scores, "rounds to bf16"),
        (tiled_heads, "neighbouring heads"),
        (capped_after_the_mask, "any cap before it"),
        (rows_in_another_order, "one tensor of positions"),
        (a_position_for_each_head, "one tensor of positions"),
        (softly_hidden, "puts -2 in the place"),
        (across_heads, "not a softmax"),
        (weights_kept, "another reader"),
        (two_places, "same positions"),
        (query_from_the_cache, "computed from a cache"),
    ],
)
def test_anything_else_stays_the_hosts_and_says_why(attention, reason):
    (site,) = grafted(attention, operands()).sites
    assert (site.pattern, site.fused, site.problem) == ("decode_attention", False, None)
    assert reason in site.reason


def causal(query, key, value, keys, values, position, sees):
    write(key, value, keys, values, position)
    return F.scaled_dot_product_attention(query, keys, values, is_causal=True, enable_gqa=True)


def uncached(query, key, value, keys, values, position, sees):
    return F.scaled_dot_product_attention(query, 2 * keys, 3 * values, sees, enable_gqa=True)


@pytest.mark.parametrize("attention", [causal, uncached])
def test_no_site(attention):
    assert not grafted(attention, operands(tokens=3)).sites


def test_a_prefill_is_found_and_left():
    (site,) = opgraft.explain(sdpa, *operands(tokens=17), policy="always").sites
    assert site.problem
    assert (site.fused, site.reason) == (
        False,
        "it has 17 tokens, and the kernels are for up to 16",
    )


def test_scatter_takes_no_negative_position():
    query, key, value, keys, values, position, sees = operands()
    compiled = torch.compile(scattered, backend="opgraft", options={"policy": "always"})
    before = keys.clone()
    with pytest.raises(RuntimeError, match="outside the cache"):
        compiled(query, key, value, keys, values, position * 0 - 1, sees)
    assert keys.equal(before)


def test_a_product_of_two_inputs_is_no_site():
    assert not opgraft.explain(torch.matmul, torch.ones(2, 4, 2, 9), torch.ones(2, 4, 9, 8)).sites


@pytest.mark.parametrize("tokens", [1, 3])
@pytest.mark.parametrize("attention", [written_out, only_read_and_written_out])
def test_one_head_of_one_row_as_a_gpu_gets_it(monkeypatch, attention, tokens):
    """Only there does Inductor turn a batch of one into a plain matmul."""
    monkeypatch.setattr(joint_graph, "check_device", lambda *_: True)
    with torch._inductor.config.patch(pattern_matcher=True, fx_graph_cache=False):
        report = grafted(attention, operands(batch=1, heads=1, groups=1, tokens=tokens))
    assert report.fused == report.found == {"decode_attention": 1}


def test_heads_that_are_padded_as_for_flash_attention_are_a_near_miss():
    def attention(query, key, value, keys, values, position, sees):
        write(key, value, keys, values, position)
        padded = (F.pad(tensor, (0, 4)) for tensor in (query, keys, values))
        return F.scaled_dot_product_attention(*padded)[..., :20]

    (site,) = grafted(attention, operands(groups=4, width=20)).sites
    assert "padded" in site.reason
