"""A step's inputs in buffers that stay where they are: the stock loop's next ones, and its cache.

The prompt fills transformers' own cache, as it always does. That is copied into buffers of a fixed
capacity, and what the steps add is copied back if anyone will read it.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils
from transformers.cache_utils import Cache, CacheLayerMixin, EncoderDecoderCache

from opgraft.hosts.fx.internals import tree_leaves, tree_map_only
from opgraft.hosts.fx.recording import CannotRecord
from opgraft.integrations.transformers.model_state import PLAIN
from opgraft.integrations.transformers.stock import StockDecoder, cache_name

CAPACITY, ENCODED = "capacity", "encoded"
"""The dynamic sizes: the tokens that the buffers hold, and those of an encoder's output."""
_LAYERS = {
    "DynamicLayer",
    "DynamicSlidingWindowLayer",
    "StaticLayer",
    "StaticSlidingWindowLayer",
    "LinearAttentionLayer",
    "LinearAttentionAndFullAttentionLayer",
    "LinearAttentionAndSlidingWindowAttentionLayer",
    "LinearAttentionAndStaticFullAttentionLayer",
    "LinearAttentionAndStaticSlidingWindowAttentionLayer",
    "DummyLayer",
}
_RECURRENT = tuple(vars(cache_utils.LinearAttentionLayer()))
"""The attributes of a layer that keeps a state of fixed size, as Mamba's do."""


@dataclass(frozen=True)
class Buffer:
    shape: tuple[int | str, ...]
    dtype: torch.dtype
    data: Tensor | None = field(repr=False, compare=False)
    """None for an argument that may change from token to token, and so must not be read."""
    start: int = field(default=0, repr=False, compare=False)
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
        self._stock, self._rows, given = stock, rows, stock.inputs()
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
        self._layers = _known_layers(cache)
        # With a static cache, the given one has four axes. Some models drop it after the prompt.
        mask, passed = stock.arguments.get(self._mask), given.pop(self._mask, None)
        if isinstance(passed, Tensor) and passed.ndim == 2:
            mask = passed  # A PEFT prompt adds its own tokens to it.
        self.position = _length_of(self._layers, mask)
        self.is_recurrent = any(map(_is_recurrent, self._layers))
        self.sizes = {} if cross is None else {ENCODED: int(cross.get_seq_length())}

        takes_mask = self._mask in inspect.signature(model.forward).parameters
        takes_mask &= any(map(_has_keys, self._layers)) and (mask is None or passed is not None)
        padding = ids.new_zeros(0, 0, dtype=torch.bool) if mask is None else mask == 0
        self._tree = {
            "ids": self._batched(ids),
            "position": Buffer((), torch.int64, torch.tensor(self.position, device="cpu")),
            "padding": Buffer((rows, CAPACITY), torch.bool, padding) if takes_mask else None,
            "window": _common_window(self._layers, model.config.get_text_config(decoder=True)),
            "layers": [self._layer(layer) for layer in self._layers],
            "cross": None if cross is None else [*map(self._cross, _known_layers(cross))],
            "others": {name: self._argument(name, value) for name, value in given.items()},
        }
        leaves = tree_leaves(self._tree)
        self.buffers = [leaf for leaf in leaves if isinstance(leaf, Buffer)]
        """The first takes each step's tokens."""
        self.signature = (self._cache, *given, *leaves)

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
        for name in _RECURRENT if _is_recurrent(layer) else ():
            state[name] = tree_map_only(Tensor, self._batched, getattr(layer, name))
        for name in ("keys", "values") if _has_keys(layer) else ():
            # A sliding layer holds only its last tokens, and a static one has room to spare.
            if (held := getattr(layer, name)).shape[2] > self.position:
                held = held[:, :, : self.position]
            shape = (self._rows, held.shape[1], CAPACITY, held.shape[3])
            state[name] = Buffer(shape, held.dtype, held, self.position - held.shape[2])
        return {"kind": type(layer), "state": state}

    def _cross(self, layer: Any) -> list[Buffer]:
        if not _has_keys(layer):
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
            if _has_keys(layer):
                layer.update(state["keys"][new], state["values"][new])
            for name in _RECURRENT if _is_recurrent(layer) else ():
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
            _in_place(**layer, position=position, capacity=capacity) for layer in tree["layers"]
        ]
        cache: Any = Cache(layers=layers)
        if tree["cross"] is not None:
            cache = EncoderDecoderCache(cache, Cache(layers=[*map(_read_only, tree["cross"])]))
        held = [*_states(layers)]
        logits: Tensor = model(**arguments, **{self._ids: tree["ids"], self._cache: cache}).logits
        if [*map(id, held)] != [*map(id, _states(layers))]:
            raise CannotRecord("the model replaces its cache's tensors, and does not write to them")
        return logits


class _InPlace:
    """Mixed into a layer of transformers' cache. All layers share one position, on the device."""

    is_compileable = is_initialized = True
    keys: Tensor
    values: Tensor
    position: Tensor
    max_cache_len: int

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        places = torch.arange(keys.shape[2], device=keys.device) + self.position
        self.position = self.position + keys.shape[2]
        # Under autocast, transformers' cache promotes them as it concatenates.
        self.keys.index_copy_(2, places, keys.to(self.keys.dtype))
        self.values.index_copy_(2, places, values.to(self.values.dtype))
        return self.keys, self.values

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        """A sliding layer holds every token too, and the mask applies its window."""
        return self.max_cache_len, 0

    def get_seq_length(self) -> Tensor:
        return self.position

    def get_max_length(self) -> int:
        return self.max_cache_len


@functools.cache
def _mixed(kind: type) -> type:
    return type(kind.__name__, (_InPlace, kind), {}) if issubclass(kind, CacheLayerMixin) else kind


def _in_place(kind: type, state: Mapping[str, Any], position: Tensor, capacity: Any) -> Any:
    layer: Any = object.__new__(_mixed(kind))
    vars(layer).update({"keys": None, "values": None, **state})
    layer.position, layer.max_cache_len = position, capacity
    return layer


def _read_only(tensors: list[Tensor]) -> Any:
    layer = cache_utils.DynamicLayer()
    (layer.keys, layer.values), layer.is_initialized = tensors, True
    return layer


def _states(layers: list[Any]) -> Iterator[object]:
    for layer in layers:
        yield from tree_leaves([value for name, value in vars(layer).items() if name != "position"])


def _is_recurrent(layer: Any) -> bool:
    return isinstance(layer, cache_utils.LinearAttentionLayer)


def _has_keys(layer: Any) -> bool:
    """A layer that reads another's keys has none."""
    return isinstance(layer, CacheLayerMixin) and layer.is_initialized


def _known_layers(cache: Any) -> list[Any]:
    if type(cache) not in (cache_utils.DynamicCache, cache_utils.StaticCache):
        raise CannotRecord(f"the cache is a {type(cache).__name__}")
    if cache.offloading:
        raise CannotRecord("the cache is offloaded")
    for layer in cache.layers:
        if (kind := type(layer)).__module__ != cache_utils.__name__ or kind.__name__ not in _LAYERS:
            raise CannotRecord(f"the cache has a {kind.__name__}")
        if getattr(layer, "record_past", False):
            raise CannotRecord("the cache records its past states")
    return list(cache.layers)


def _length_of(layers: list[Any], mask: Tensor | None) -> int:
    lengths = {int(layer.get_seq_length()) for layer in layers if _has_keys(layer)}
    if mask is not None:
        lengths.add(mask.shape[-1] - 1)
    if len(lengths) > 1 or (mask is not None and mask.ndim != 2):
        raise CannotRecord("the cache's layers and the attention mask differ in length")
    return max(lengths, default=0)


def _common_window(layers: list[Any], config: Any) -> int | None:
    """Some models leave it to the cache to forget old tokens, and their masks have no window."""
    windows = {getattr(layer, "sliding_window", None) for layer in layers if _has_keys(layer)}
    is_chunked = getattr(config, "attention_chunk_size", None) is not None
    return windows.pop() if len(windows) == 1 and not is_chunked else None
