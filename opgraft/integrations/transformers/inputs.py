"""A step's inputs in buffers that stay where they are: the stock loop's next ones, and its cache.

The prompt fills transformers' own cache, as it always does. That is copied into buffers of a fixed
capacity, and what the steps add is copied back if anyone will read it.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, EncoderDecoderCache

from opgraft.hosts.fx.internals import tree_leaves, tree_map_only
from opgraft.hosts.fx.recording import CannotRecord
from opgraft.integrations.transformers import caches
from opgraft.integrations.transformers.model_state import PLAIN
from opgraft.integrations.transformers.stock import StockDecoder, cache_name

CAPACITY, ENCODED = "capacity", "encoded"
"""The dynamic sizes: the tokens that the buffers hold, and those of an encoder's output."""


@dataclass(frozen=True, eq=False)
class Buffer:
    shape: tuple[int | str, ...]
    dtype: torch.dtype
    data: Tensor | None
    """None for an argument that may change from token to token, and so must not be read."""
    start: int = 0
    """Where the data goes along the capacity. Along other axes it comes first."""
    name: str = ""

    def within(self, tensor: Tensor) -> Tensor:
        assert self.data is not None
        for axis, (size, held) in enumerate(zip(self.shape, self.data.shape, strict=True)):
            if size != held:
                tensor = tensor.narrow(axis, self.start if size == CAPACITY else 0, held)
        return tensor


class StepInputs:
    """Of the stock loop's next step, in a batch of `rows`. Those past its own are padding."""

    def __init__(self, stock: StockDecoder, rows: int) -> None:
        self._rows, given = rows, stock.inputs()
        model, self.batch = stock.model, len(stock.ids)
        prefix = "decoder_" * model.config.is_encoder_decoder
        self._ids, self._positions = f"{prefix}input_ids", f"{prefix}position_ids"
        self._mask, self._cache = f"{prefix}attention_mask", cache_name(given)
        cache, ids = given.pop(self._cache, None), given.pop(self._ids, None)
        if cache is None or cache is not stock.cache:
            raise CannotRecord("the model keeps no cache between its steps")
        if ids is None or ids.shape != (self.batch, 1):
            raise CannotRecord("the model reads more than one token in a step")
        self.device, cross = ids.device, None
        if type(cache) is EncoderDecoderCache:
            cross, cache = cache.cross_attention_cache, cache.self_attention_cache
        self._layers = caches.known_layers(cache)
        # With a static cache, the given one has four axes. Some models drop it after the prompt.
        mask, passed = stock.arguments.get(self._mask), given.pop(self._mask, None)
        if isinstance(passed, Tensor) and passed.ndim == 2:
            mask = passed  # A PEFT prompt adds its own tokens to it.
        self.position = caches.length_of(self._layers, mask)
        self.is_recurrent = any(map(caches.is_recurrent, self._layers))
        self.sizes = {} if cross is None else {ENCODED: int(cross.get_seq_length())}

        takes_mask = self._mask in inspect.signature(model.forward).parameters
        takes_mask &= any(map(caches.has_keys, self._layers)) and (
            mask is None or passed is not None
        )
        padding = ids.new_zeros(0, 0, dtype=torch.bool) if mask is None else mask == 0
        self._tree = {
            "ids": self._batched(ids),
            "position": Buffer((), torch.int64, torch.tensor(self.position, device="cpu")),
            "padding": Buffer((rows, CAPACITY), torch.bool, padding) if takes_mask else None,
            "window": caches.common_window(
                self._layers, model.config.get_text_config(decoder=True)
            ),
            "layers": [self._layer(layer) for layer in self._layers],
            "cross": None if cross is None else [*map(self._cross, caches.known_layers(cross))],
            "others": {name: self._argument(name, value) for name, value in given.items()},
        }
        leaves = tree_leaves(self._tree)
        self.buffers = [leaf for leaf in leaves if isinstance(leaf, Buffer)]
        """The first takes each step's tokens."""
        # It outlives the call, so it holds no data.
        described = ((x.shape, x.dtype, x.name) if isinstance(x, Buffer) else x for x in leaves)
        self.signature = (self._cache, *given, *described)

    def _batched(self, tensor: Tensor, encoded_axis: int | None = None) -> Buffer:
        shape: list[int | str] = [self._rows, *tensor.shape[1:]] if tensor.ndim else []
        if encoded_axis:
            shape[encoded_axis] = ENCODED
        return Buffer(tuple(shape), tensor.dtype, tensor)

    def _argument(self, name: str, value: Any) -> Any:
        if name == self._positions and value is not None and value.shape[-1] == 1:
            # Vision-language models have several positions for a token, before the batch.
            leading = value.shape[:-2]
            return Buffer(
                (*leading, self._rows, 1), value.dtype, value.expand(*leading, self.batch, 1)
            )
        if name.endswith("token_type_ids") and getattr(value, "shape", None) == (self.batch, 1):
            return self._batched(value)
        if not all(type(leaf) in PLAIN or isinstance(leaf, Tensor) for leaf in tree_leaves(value)):
            raise CannotRecord(f"the model's argument {name} is a {type(value).__name__}")
        return tree_map_only(Tensor, functools.partial(self._other_tensor, name), value)

    def _other_tensor(self, name: str, tensor: Tensor) -> Buffer:
        is_encoders = name.startswith("encoder_") or name == "attention_mask"
        if is_encoders and tensor.shape[:2] == (self.batch, self.sizes.get(ENCODED)):
            return self._batched(tensor, 1)
        return Buffer((1,) * tensor.ndim, tensor.dtype, None, name=name)

    def _layer(self, layer: Any) -> dict[str, Any]:
        state: dict[str, Any] = {}
        for name in caches.RECURRENT if caches.is_recurrent(layer) else ():
            state[name] = tree_map_only(Tensor, self._batched, getattr(layer, name))
        for name in ("keys", "values") if caches.has_keys(layer) else ():
            # A sliding layer holds only its last tokens, and a static one has room to spare.
            if (held := getattr(layer, name)).shape[2] > self.position:
                held = held[:, :, : self.position]
            shape = (self._rows, held.shape[1], CAPACITY, held.shape[3])
            state[name] = Buffer(shape, held.dtype, held, self.position - held.shape[2])
        return {"kind": type(layer), "state": state}

    def _cross(self, layer: Any) -> list[Buffer]:
        if not caches.has_keys(layer):
            raise CannotRecord("a layer keeps no cache of the encoder's keys")
        return [self._batched(tensor, 2) for tensor in (layer.keys, layer.values)]

    def _filled(self, tensors: list[Tensor]) -> Any:
        by_id = dict(zip(map(id, self.buffers), tensors, strict=True))
        return tree_map_only(Buffer, lambda buffer: by_id[id(buffer)], self._tree)

    def load(self, tensors: list[Tensor]) -> None:
        """Into zeroed ones, in the order of `buffers`."""
        for buffer, tensor in zip(self.buffers, tensors, strict=True):
            if buffer.data is not None:
                buffer.within(tensor).copy_(buffer.data, non_blocking=True)

    def store(self, tensors: list[Tensor], first: int, end: int) -> None:
        """Adds these steps to transformers' cache. A recurrent state must be at the last."""
        new = (slice(self.batch), slice(None), slice(self.position + first, self.position + end))
        for layer, filled in zip(self._layers, self._filled(tensors)["layers"], strict=True):
            state = filled["state"]
            if caches.has_keys(layer):
                layer.update(state["keys"][new], state["values"][new])
            for name in caches.RECURRENT if caches.is_recurrent(layer) else ():
                pairs = zip(
                    tree_leaves(getattr(layer, name)), tree_leaves(state[name]), strict=True
                )
                for theirs, ours in pairs:
                    if isinstance(theirs, Tensor):
                        theirs.copy_(ours[: self.batch] if ours.ndim else ours)

    def forward(self, model: Callable[..., Any], tensors: list[Tensor]) -> Tensor:
        """One step, which moves the buffers on to the next. It returns the logits."""
        tree = self._filled(tensors)
        arguments, position = tree["others"], tree["position"].clone()
        # Here and not at the end, where it would need a kernel of its own.
        tree["position"].add_(1)
        if (positions := arguments.get(self._positions)) is not None:
            arguments[self._positions] = positions.clone()
            positions.add_(1)
        if (padding := tree["padding"]) is not None:
            age = position - torch.arange(padding.shape[1], device=self.device)
            is_held = (age >= 0) & (age < tree["window"]) if tree["window"] else age >= 0
            arguments[self._mask] = (is_held & ~padding).long()
        attended = (layer["state"].get("keys") for layer in tree["layers"])
        capacity = next((keys.shape[2] for keys in attended if keys is not None), None)
        layers = [
            caches.in_place(**layer, position=position, capacity=capacity)
            for layer in tree["layers"]
        ]
        cache: Any = Cache(layers=layers)
        if tree["cross"] is not None:
            cache = EncoderDecoderCache(
                cache, Cache(layers=[*map(caches.read_only, tree["cross"])])
            )
        held = [*caches.states(layers)]
        logits: Tensor = model(**arguments, **{self._ids: tree["ids"], self._cache: cache}).logits
        if [*map(id, held)] != [*map(id, caches.states(layers))]:
            raise CannotRecord("the model replaces its cache's tensors, and does not write to them")
        return logits
