"""Quantised layers and attentions in NumPy, since onnxruntime has no float64 kernel for them.

This shares nothing with the importer, so a layout or a rule that is misread there shows.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from opgraft.verify.compare import Array

Attributes = Mapping[str, Any]
Reference = Callable[..., list[Any] | None]
"""It takes a node's attributes and inputs. None leaves the node to onnxruntime."""
MATMUL_NBITS = "com.microsoft.MatMulNBits"
_AT_ONCE = 1 << 20


def _unpacked(packed: Array, bits: int) -> Array:
    codes = packed[..., None] >> np.arange(0, 8, bits, dtype=np.uint8) & (1 << bits) - 1
    return np.asarray(codes.reshape(len(packed), -1))


def _matmul_nbits(
    named: Attributes,
    x: Array,
    codes: Array,
    scales: Array,
    zeros: Any = None,
    index: Any = None,
    bias: Any = None,
) -> list[Any] | None:
    outputs, inputs, block, bits = named["N"], named["K"], named["block_size"], named.get("bits", 4)
    if (
        index is not None
        or named.get("weight_prepacked")
        or bits not in (2, 4, 8)
        or not codes.size
    ):
        return None
    codes, scales = codes.reshape(outputs, -1), scales.reshape(outputs, -1, 1)
    zeros = (
        np.full((outputs, 1), 2.0 ** (bits - 1)) if zeros is None else zeros.reshape(outputs, -1)
    )
    zeros = (_unpacked(zeros, bits) if zeros.dtype == np.uint8 else zeros)[
        :, : scales.shape[1], None
    ]
    rows, sums = x.reshape(-1, inputs), []
    for start in range(0, outputs, step := max(_AT_ONCE // inputs, 1)):
        part = slice(start, start + step)
        weight = _unpacked(codes[part], bits).reshape(-1, scales.shape[1], block).astype(x.dtype)
        weight -= zeros[part]
        weight *= scales[part]
        sums.append(rows @ weight.reshape(len(weight), -1)[:, :inputs].T)
    return [np.concatenate(sums, 1).reshape(*x.shape[:-1], outputs) + (0 if bias is None else bias)]


def as_allowed(named: Attributes, x: Array, *others: Any) -> list[Any] | None:
    """A `MatMulNBits` that takes all that its accuracy level allows. onnxruntime may take less."""
    if named.get("accuracy_level") != 4 or not np.isfinite(x).all():
        return None
    spare = [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % named["block_size"])]
    padded = np.pad(x.astype(np.float32), spare)
    blocks = padded.reshape(-1, named["block_size"])
    steps = np.maximum(np.abs(blocks).max(1, keepdims=True) / 127, np.finfo(np.float32).tiny)
    rounded = (np.rint(blocks / steps) * steps).reshape(padded.shape)[..., : x.shape[-1]]
    results = _matmul_nbits(named, rounded, *others)
    return results and [results[0].astype(x.dtype)]


def on_integers(nudge: float | None) -> dict[str, Reference]:
    """Activations are rounded after a `nudge`, in steps. With None they are not rounded."""

    def quantize(named: Attributes, x: Array) -> list[Any]:
        least, most = x.min(initial=0), x.max(initial=0)
        scale = (most - least) / 255 or 1.0
        zero = np.rint(-least / scale)
        codes = (
            x / scale + zero
            if nudge is None
            else np.clip(np.rint(x / scale + nudge) + zero, 0, 255)
        )
        return [*map(np.asarray, (codes, scale, zero))]

    def sums(
        named: Attributes, x: Array, weight: Array, x_zero: Any = 0, zero: Any = 0
    ) -> list[Any]:
        x, weight = (
            a.astype(np.float64) - (0 if z is None else z) for a, z in ((x, x_zero), (weight, zero))
        )
        return [x @ weight]

    def scaled(
        named: Attributes,
        x: Array,
        weight: Array,
        step: Array,
        scale: Array,
        x_zero: Any = 0,
        zero: Any = 0,
        bias: Any = None,
    ) -> list[Any]:
        return [
            sums(named, x, weight, x_zero, zero)[0] * step * scale + (0 if bias is None else bias)
        ]

    def whole(named: Attributes, x: Array, weight: Array, scale: Array, *rest: Any) -> list[Any]:
        codes, step, centre = quantize(named, x)
        return scaled(named, codes, weight, step, scale, centre, *rest)

    return {
        "DynamicQuantizeLinear": quantize,
        "MatMulInteger": sums,
        "com.microsoft.MatMulIntegerToFloat": scaled,
        "com.microsoft.DynamicQuantizeMatMul": whole,
    }


def _padded(inputs: Sequence[Any]) -> list[Any]:
    return [*inputs, *[None] * 5]


def _by_heads(tensor: Array, heads: int) -> Array:
    if tensor.ndim == 4:
        return tensor
    return tensor.reshape(*tensor.shape[:2], heads, tensor.shape[2] // heads).swapaxes(1, 2)


def _flat(tensor: Array) -> Array:
    batch, heads, tokens, width = tensor.shape
    return tensor.swapaxes(1, 2).reshape(batch, tokens, heads * width)


def _attended(
    named: Attributes, query: Array, keys: Array, values: Array, bias: Array, sinks: Any = -np.inf
) -> Array:
    """A row that sees nothing gives zeros, and what no row sees is not read."""
    keys, values = (np.repeat(own, query.shape[1] // own.shape[1], 1) for own in (keys, values))
    scores = query @ keys.swapaxes(2, 3) * (named.get("scale") or query.shape[-1] ** -0.5)
    if (cap := named.get("softcap", 0)) > 0:
        scores = cap * np.tanh(scores / cap)
    scores = np.where(bias == -np.inf, bias, scores + bias)
    top = np.maximum(scores.max(-1, keepdims=True, initial=np.finfo(np.float64).min), sinks)
    weights = np.exp(scores - top)
    total = weights.sum(-1, keepdims=True) + np.exp(sinks - top)
    values = np.where((scores == -np.inf).all(2)[..., None], 0, values)
    return np.asarray(weights @ values / np.where(total == 0, 1, total))


def _group_query_attention(named: Attributes, query: Array, *others: Any) -> list[Any] | None:
    key, value, keys, values, lasts, total, cos, sin, ids, bias, sinks, *more = _padded(others)
    is_other = (
        named.get("causal", 1) != 1 or named.get("sliding_window_cache") or named.get("qk_output")
    )
    if is_other or keys is None or any(own is not None for own in more):
        return None
    heads, groups, tokens = named["num_heads"], named["kv_num_heads"], query.shape[1]
    if key is None:
        query, key, value = np.split(
            _by_heads(query, heads + 2 * groups), [heads, heads + groups], 1
        )
    query, key, value = map(_by_heads, (query, key, value), (heads, groups, groups))
    ends, is_first = lasts.reshape(-1, 1) + 1, tokens == total.item()
    places = (0 * ends if is_first else ends - tokens) + np.arange(tokens)
    if named.get("do_rotary") == 1:
        rows = places if ids is None else ids.flat[0] + places if is_first else ids[:, :tokens]
        pairs, c, s = cos.shape[1], cos[rows][:, None], sin[rows][:, None]
        a, b = (
            (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2))
            if named.get("rotary_interleaved") == 1
            else (slice(pairs), slice(pairs, 2 * pairs))
        )
        query, key = query.copy(), key.copy()
        for x in (query, key):
            x[..., a], x[..., b] = x[..., a] * c - x[..., b] * s, x[..., b] * c + x[..., a] * s
    length = max(keys.shape[2], total.item())
    caches = [np.zeros((*key.shape[:2], length, key.shape[3])) for _ in range(2)]
    for cache, past, new in zip(caches, (keys, values), (key, value), strict=True):
        for row, start in enumerate(places[:, 0] if tokens else ()):
            cache[row, :, :start], cache[row, :, start : start + tokens] = (
                past[row, :, :start],
                new[row],
            )
    behind, window = (
        places[:, None, :, None] - np.arange(length),
        named.get("local_window_size", -1),
    )
    seen = (
        (behind >= 0)
        & (np.arange(length) < ends[:, None, None])
        & ((behind < window) | (window < 0))
    )
    bias = 0 if bias is None else np.pad(bias, [(0, 0)] * 3 + [(0, length - bias.shape[3])])
    sinks = (
        (0 if named.get("smooth_softmax") == 1 else -np.inf)
        if sinks is None
        else sinks[:, None, None]
    )
    return [
        _flat(_attended(named, query, caches[0], caches[1], np.where(seen, bias, -np.inf), sinks)),
        *caches,
    ]


def _attention(
    named: Attributes, x: Array, key: Array, value: Array, *others: Any
) -> list[Any] | None:
    mask, past_keys, past_values, ends, *_ = _padded(others)
    if any("window" in name for name in named):
        return None
    query, offset = _by_heads(x, named.get("q_num_heads", 1)), 0
    keys, values = (_by_heads(own, named.get("kv_num_heads", 1)) for own in (key, value))
    if past_keys is not None:
        keys, values = (
            np.concatenate(pair, 2) for pair in ((past_keys, keys), (past_values, values))
        )
        offset = past_keys.shape[2]
    places, seen = np.arange(keys.shape[2]), np.array(True)
    if ends is not None:
        seen, offset = (
            places < ends.reshape(-1, 1, 1, 1),
            ends.reshape(-1, 1, 1, 1) - query.shape[2],
        )
    if named.get("is_causal"):
        seen = seen & (places <= np.arange(query.shape[2])[:, None] + offset)
    if mask is not None:
        seen = seen & (mask if mask.dtype == bool else mask > np.finfo(np.float32).min)
    bias = np.where(seen, 0 if mask is None or mask.dtype == bool else mask, -np.inf)
    out = _attended(named, query, keys, values, bias)
    return [_flat(out) if x.ndim == 3 else out, keys, values]


IN_FLOAT64: dict[str, Reference] = {
    MATMUL_NBITS: _matmul_nbits,
    "com.microsoft.GroupQueryAttention": _group_query_attention,
    "Attention": _attention,
}
