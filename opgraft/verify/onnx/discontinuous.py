"""Reads discontinuous ONNX ops as the choices that they make."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from opgraft.hosts.onnx.nodes import describe, kind_of
from opgraft.verify.choices import Choice, Ranking, Step
from opgraft.verify.compare import Array, is_float

Choose = Callable[[Choice], Array]

COMPARISONS = ("Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Equal")
RANKINGS = ("TopK", "ArgMax", "ArgMin")
UNFOLLOWED = ("Bernoulli", "Hardmax", "Mod", "Multinomial", "NonMaxSuppression", "Unique")
"""These are discontinuous too, and the original cannot take another side in them."""
_LEVELS: dict[str, Callable[[Array], Array]] = {
    **dict.fromkeys((*COMPARISONS, "Sign"), np.sign),
    "Round": np.rint,
    "Floor": np.floor,
    "Ceil": np.ceil,
}


def chosen(
    node: ir.Node,
    attributes: Mapping[str, Any],
    inputs: list[Any],
    results: list[Any],
    choose: Choose,
) -> list[Any]:
    """The node's results, with those that `choose` gives in the place of its own."""
    kind, x = kind_of(node), inputs[0] if inputs else None
    if not isinstance(x, np.ndarray) or not is_float(x) or not x.size:
        return results
    if kind == "TopK":
        axis, is_sorted = attributes.get("axis", -1), bool(attributes.get("sorted", 1))
        indices = choose(Ranking(describe(node), x, results[1], axis, is_sorted))
        return [np.take_along_axis(x, indices, axis), indices]
    if kind in RANKINGS:
        axis = attributes.get("axis", 0)
        own = results[0] if results[0].ndim == x.ndim else np.expand_dims(results[0], axis)
        index = choose(Ranking(describe(node), x, own, axis, breaks_ties=True))
        return [index.reshape(results[0].shape)]
    if kind in _LEVELS:
        return [choose(Step(describe(node), tuple(inputs), results[0], _LEVELS[kind]))]
    if kind in ("Cast", "CastLike") and results[0].dtype.kind in "iub":
        level = np.sign if results[0].dtype == bool else np.trunc
        return [choose(Step(describe(node), (x,), results[0], level))]
    if node.op_type in ("QuantizeLinear", "DynamicQuantizeLinear") and not is_float(results[0]):
        scale = (results if kind == "DynamicQuantizeLinear" else inputs)[1]
        steps = x.astype(np.result_type(x.dtype, np.float32)) / _broadcast(scale, x, attributes)
        return [choose(Step(describe(node), (steps,), results[0], np.rint)), *results[1:]]
    return results


def _broadcast(scale: Array, x: Array, attributes: Mapping[str, Any]) -> Array:
    """A quantiser's scale, for each element."""
    if scale.size == 1:
        return scale.reshape(())
    axis = attributes.get("axis", 1) % x.ndim
    if block := attributes.get("block_size"):
        return np.repeat(scale, block, axis).take(range(x.shape[axis]), axis)
    return scale.reshape(-1, *[1] * (x.ndim - 1 - axis))
