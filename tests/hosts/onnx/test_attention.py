"""The spellings of an attention with a cache, against onnxruntime's own nodes."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from both_hosts import without_library
from onnx_graphs import model_of, normal, op_types, saved, with_and_without_library
from onnx_llms import error_of, fed, gqa, gqa_inputs, grafted, one_node
from transformers.models.llama.modeling_llama import repeat_kv

import opgraft

slow = pytest.mark.exhaustive
ONE = {"decode_attention": 1}
CALLS = [
    (5, 0, [5, 2], 5),
    (70, 0, [70], 70),
    (1, 90, [91, 7], 91),
    (1, 200, [150, 1], 150),
    (2, 9, [11], 11),
    (40, 130, [100], 100),
]
"""Tokens, the length of the past, each row's end, and the total."""


def assert_as_the_source(folder, model, all_feeds, fused=ONE, allowed=4e-6):
    source, path = (
        onnxruntime.InferenceSession(model.SerializeToString()),
        grafted(folder, model, fused),
    )
    for feeds, both in zip(all_feeds, with_and_without_library(path, *all_feeds), strict=True):
        for results in both:
            for ours, theirs in zip(results, source.run(None, feeds), strict=True):
                assert ours.shape == theirs.shape and error_of(ours, theirs) <= allowed
    verdict = opgraft.testing.verify(folder / "model.onnx", path, inputs=all_feeds)
    assert verdict.equivalent, str(verdict)
    return path


@pytest.mark.parametrize(
    ("form", "how"),
    [
        (dict(packed=True, pairs=16), dict(local_window_size=20)),
        (
            dict(pairs=8, ids=True, bias=True, sinks=True),
            dict(softcap=2.0, rotary_interleaved=1, scale=0.5),
        ),
        pytest.param(dict(width=24, heads=3, groups=3), dict(smooth_softmax=1), marks=slow),
        pytest.param({}, dict(local_window_size=1), marks=slow),
        pytest.param(dict(width=256, heads=2, groups=1, pairs=128), {}, marks=slow),
        pytest.param(dict(packed=True, pairs=16, dtype=np.float16), {}, marks=slow),
    ],
)
def test_group_query_attention(tmp_path, form, how):
    calls = [gqa_inputs(*call, **form) for call in CALLS]
    model = gqa(calls[0], form.get("heads", 4), form.get("groups", 2), **how)
    assert_as_the_source(
        tmp_path, model, [fed(model, c) for c in calls], allowed=2e-3 if "dtype" in form else 4e-6
    )


@slow
def test_a_window_with_sinks_agrees_on_all_but_padding(tmp_path):
    """For a token of padding, onnxruntime's two kernels do not agree on where the window ends."""
    inputs = gqa_inputs(*CALLS[0], sinks=True)
    model = gqa(inputs, local_window_size=2)
    path, is_token = grafted(tmp_path, model, ONE), np.arange(5) <= inputs["lasts"][:, None]
    ours, theirs = (
        session.run(None, fed(model, inputs))[0][is_token]
        for session in (opgraft.inference_session(path), onnxruntime.InferenceSession(path))
    )
    assert error_of(ours, theirs) <= 4e-6
    assert opgraft.testing.verify(tmp_path / "model.onnx", path).equivalent


def test_a_layer_that_only_reads_anothers_cache(tmp_path):
    calls = [
        gqa_inputs(*call, pairs=16) for call in ((1, 8, [5, 8], 8), (4, 8, [4], 4), (2, 9, [9], 9))
    ]
    calls = [call | {name: call[name][:, :0] for name in "kv"} for call in calls]
    model = gqa(calls[0])
    path, source = (
        grafted(tmp_path, model, ONE),
        onnxruntime.InferenceSession(model.SerializeToString()),
    )
    session = opgraft.inference_session(path)
    for feeds in (fed(model, call) for call in calls):
        for ours, theirs in zip(session.run(None, feeds), source.run(None, feeds), strict=True):
            assert ours.shape == theirs.shape and error_of(ours, theirs) <= 4e-6


def attention_inputs(tokens, past, mask=None, flat=False):
    def heads(count, width, seed):
        return normal(
            *((2, tokens, count * width) if flat else (2, count, tokens, width)), seed=seed
        )

    bias = normal(2, 1, tokens, past + tokens, seed=5)
    bias[0, 0, 0] = np.finfo("f").min
    return {
        "q": heads(4, 16, 0), "k": heads(2, 16, 1), "v": heads(2, 24, 2),
        "mask": {None: None, "bool": bias > -0.5, "float": bias}[mask],
        "keys": normal(2, 2, past, 16, seed=3), "values": normal(2, 2, past, 24, seed=4),
    }  # fmt: skip


@pytest.mark.parametrize(
    ("form", "how"),
    [
        (
            dict(mask="float", flat=True),
            dict(is_causal=1, softcap=3.0, q_num_heads=4, kv_num_heads=2),
        ),
        pytest.param(dict(mask="bool"), dict(scale=0.1), marks=slow),
    ],
)
def test_the_standard_op_with_a_past(tmp_path, form, how):
    calls = [attention_inputs(tokens, past, **form) for tokens, past in ((1, 70), (3, 0), (30, 5))]
    model = one_node("Attention", calls[0], **how)
    path = assert_as_the_source(tmp_path, model, [fed(model, call) for call in calls])
    assert op_types(onnx.load(path)) == ["CachedAttention"]


TENSORS = """float[B, 4, S, 16] q, float[B, 2, S, 16] k, float[B, 2, S, 16] v,
    float[B, 2, P, 16] keys, float[B, 2, P, 16] values"""
RESULTS = "float[B, 4, S, 16] y, float[B, 2, L, 16] new_keys, float[B, 2, L, 16] new_values"
SCATTERED = f"""g ({TENSORS}, int64[B] starts, int64[B] lengths) => ({RESULTS}) {{
    new_keys = TensorScatter(keys, k, starts) new_values = TensorScatter(values, v, starts)
    y = Attention<is_causal=1>(q, new_keys, new_values, , , , lengths) }}"""
JOINED = "new_keys = Concat<axis=2>(keys, k) new_values = Concat<axis=-2>(values, v)"
PLAIN = f"""g ({TENSORS.replace("B, 4", "B, 2")}, bool[B, 1, S, M] seen)
    => ({RESULTS.replace("B, 4", "B, 2")}) {{ {JOINED}
    turned = Transpose<perm=[0, 1, 3, 2]>(new_keys)
    a = Mul(q, half) b = Mul(turned, half) products = MatMul(a, b)
    end = Shape<start=2, end=3>(new_keys) cut = Slice(seen, zero, end, last)
    bias = Where(cut, nought, nothing)
    scores = Add(products, bias) p = Softmax<axis=-1>(scores) n = IsNaN(p) w = Where(n, nought, p)
    y = MatMul(w, new_values) }}"""


def plain(text=PLAIN):
    numbers = {"half": 0.5, "nought": 0, "nothing": -np.inf}
    return model_of(
        text,
        zero=np.array([0]),
        last=np.array([-1]),
        **{k: np.array(n, "f") for k, n in numbers.items()},
    )


def tensors(tokens, past, heads=4):
    shapes = {
        "q": (heads, tokens),
        "k": (2, tokens),
        "v": (2, tokens),
        "keys": (2, past),
        "values": (2, past),
    }
    return {name: normal(2, *shape, 16, seed=at) for at, (name, shape) in enumerate(shapes.items())}


def test_the_standard_op_over_a_cache_of_a_fixed_size(tmp_path):
    starts = np.array([50, 3])
    calls = [tensors(n, 90) | {"starts": starts, "lengths": starts + n} for n in (1, 30)]
    path = assert_as_the_source(tmp_path, model_of(SCATTERED, opset=24), calls)
    assert opgraft.testing.verify(tmp_path / "model.onnx", path).equivalent


def test_plain_nodes_with_a_mask_that_is_cut_or_repeated(tmp_path):
    sizes = [(1, 70, 71), (30, 5, 50), (3, 0, 3), (2, 4, 1)]
    calls = [
        tensors(n, past, 2) | {"seen": normal(2, 1, n, length) > 0} for n, past, length in sizes
    ]
    path = assert_as_the_source(tmp_path, plain(), calls)
    assert op_types(onnx.load(path)) == ["CachedAttention"]
    session = opgraft.inference_session(path)
    for wrong in (
        {"seen": calls[0]["seen"][..., :9]},
        {"values": normal(2, 2, 9, 16)},
        {"k": normal(3, 2, 1, 16)},
    ):
        with pytest.raises(Exception, match="the sizes of its operands do not fit together"):
            session.run(None, calls[0] | wrong)


def test_torchs_export_of_heads_that_share_a_cache(tmp_path):
    class Step(torch.nn.Module):
        def forward(self, q, k, v, keys, values):
            keys, values = torch.cat([keys, k], 2), torch.cat([values, v], 2)
            k, v = repeat_kv(keys, 2), repeat_kv(values, 2)
            return torch.softmax(q @ k.transpose(2, 3) * 0.25, -1) @ v, keys, values

    given = {name: torch.from_numpy(array) for name, array in tensors(3, 7).items()}
    axes = {name: {2: "new" if name in "qkv" else "past"} for name in given}
    model = torch.onnx.export(Step().eval(), kwargs=given, dynamic_shapes=axes, verbose=False)
    path = assert_as_the_source(tmp_path, model.model_proto, [tensors(1, 70), tensors(30, 0)])
    assert onnxruntime.InferenceSession(path).run(None, tensors(0, 0))[0].shape == (2, 4, 0, 16)
    assert op_types(onnx.load(path)) == ["CachedAttention"]


def test_values_that_are_joined_in_the_other_order(tmp_path):
    calls = [tensors(n, 5, 2) | {"seen": normal(2, 1, n, n + 5) > 0} for n in (1, 9)]
    assert_as_the_source(tmp_path, plain(PLAIN.replace("(values, v)", "(v, values)")), calls)


def test_verify_makes_a_mask_of_four_axes_that_covers_the_cache(tmp_path):
    with without_library():
        grafted(
            tmp_path,
            plain(PLAIN.replace("] seen", "] mask").replace("(seen", "(mask")),
            ONE,
            verify=True,
        )


def test_a_mask_that_is_cut_to_another_length_stays_cut(tmp_path):
    with without_library():
        path = grafted(tmp_path, plain(PLAIN.replace("end=3>(new_keys)", "end=3>(k)")), ONE)
    assert "Slice" in op_types(onnx.load(path))


def test_causal_after_a_concat_counts_from_the_first_key(tmp_path):
    text = f"""g ({TENSORS}) => ({RESULTS}) {{
        {JOINED} y = Attention<is_causal=1>(q, new_keys, new_values) }}"""
    assert_as_the_source(tmp_path, model_of(text, opset=23), [tensors(2, 5)])


@pytest.mark.parametrize(
    ("how", "because"),
    [
        (dict(causal=0), "it is not causal"),
        (dict(qk_output=1), "returns its scores"),
        (dict(local_window_size=0), "cannot read"),
    ],
)
def test_a_form_that_is_not_taken_is_named(tmp_path, how, because):
    (site,) = opgraft.explain(saved(gqa(gqa_inputs(*CALLS[0]), **how), tmp_path / "a.onnx")).sites
    assert (site.pattern, site.fused) == ("decode_attention", False) and because in site.reason


def test_it_is_turned_off_by_its_patterns_name(tmp_path):
    grafted(tmp_path, gqa(gqa_inputs(*CALLS[0])), {}, disable=["decode_attention"])
