"""The results of random nodes. Both models get the same numbers, in every run."""

from __future__ import annotations

import zlib
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from opgraft.hosts.onnx.nodes import all_nodes, attribute, constant_tensor, input_of, kind_of

_FAMILIES = {
    **dict.fromkeys(("RandomNormal", "RandomNormalLike"), "normal"),
    **dict.fromkeys(("RandomUniform", "RandomUniformLike", "Bernoulli", "Dropout"), "uniform"),
    "Multinomial": "gumbel",
}


class RandomOps:
    def __init__(self, models: tuple[ir.Model, ir.Model], seed: int) -> None:
        """Nodes are paired by their seed or the name of their result, and the rest in order."""
        self._seed, self._streams = seed, dict[ir.Node, str]()
        nodes = [[*filter(_is_random, all_nodes(model))] for model in models]
        first, second = ({node.outputs[0].name for node in own} for own in nodes)
        for own in nodes:
            counts = Counter[str]()
            for node in own:
                name, family = node.outputs[0].name, _FAMILIES[kind_of(node)]
                label = f"{family} {name if name in first and name in second else ''}"
                counts[label] += 1
                self._streams[node] = f"{label} {counts[label]}"
                if (own_seed := attribute(node, "seed")) is not None:
                    self._streams[node] = f"{family} from {own_seed}"

    def __contains__(self, node: ir.Node) -> bool:
        return node in self._streams

    def results(
        self, node: ir.Node, attributes: Mapping[str, Any], inputs: list[Any], visit: int
    ) -> list[Any]:
        kind = kind_of(node)
        x: Any = inputs[0] if inputs else np.zeros((), np.float32)
        random = np.random.default_rng(
            [self._seed, zlib.crc32(self._streams[node].encode()), visit]
        )
        shape = attributes.get("shape", x.shape)
        dtype = ir.DataType(attributes["dtype"]).numpy() if "dtype" in attributes else x.dtype
        if kind == "Dropout":
            ratio = 0.5 if inputs[1] is None else inputs[1].item()
            kept = random.random(shape) >= ratio * inputs[2].item()
            scale = 1 / (1 - ratio * inputs[2].item())
            return [np.asarray(x.astype(np.float64) * kept * scale).astype(dtype), np.asarray(kept)]
        if kind == "Multinomial":
            noise = random.gumbel(size=(len(x), attributes.get("sample_size", 1), x.shape[1]))
            numbers = (x[:, None].astype(np.float64) + noise).argmax(-1)
            dtype = dtype if "dtype" in attributes else np.dtype(np.int32)
        elif kind == "Bernoulli":
            numbers = random.random(shape) < x
        elif _FAMILIES[kind] == "normal":
            numbers = random.normal(attributes.get("mean", 0), attributes.get("scale", 1), shape)
        else:
            numbers = random.uniform(attributes.get("low", 0), attributes.get("high", 1), shape)
        return [np.asarray(numbers).astype(dtype)]


def _is_random(node: ir.Node) -> bool:
    if kind_of(node) != "Dropout":
        return kind_of(node) in _FAMILIES
    mode = input_of(node, 2)
    tensor = constant_tensor(mode)
    return mode is not None and (tensor is None or bool(tensor.numpy().item()))
