"""The layers of transformers' caches that a step can hold, and their stand-ins while it records."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils
from transformers.cache_utils import CacheLayerMixin

from opgraft.hosts.fx.internals import tree_leaves
from opgraft.hosts.fx.recording import CannotRecord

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
RECURRENT = tuple(vars(cache_utils.LinearAttentionLayer()))
"""The attributes of a layer that keeps a state of fixed size, as Mamba's do."""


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


def in_place(kind: type, state: Mapping[str, Any], position: Tensor, capacity: Any) -> Any:
    layer: Any = object.__new__(_mixed(kind))
    vars(layer).update({"keys": None, "values": None, **state})
    layer.position, layer.max_cache_len = position, capacity
    return layer


def read_only(tensors: list[Tensor]) -> Any:
    layer = cache_utils.DynamicLayer()
    (layer.keys, layer.values), layer.is_initialized = tensors, True
    return layer


def states(layers: list[Any]) -> Iterator[object]:
    for layer in layers:
        yield from tree_leaves([value for name, value in vars(layer).items() if name != "position"])


def is_recurrent(layer: Any) -> bool:
    return isinstance(layer, cache_utils.LinearAttentionLayer)


def has_keys(layer: Any) -> bool:
    """A layer that reads another's keys has none."""
    return isinstance(layer, CacheLayerMixin) and layer.is_initialized


def known_layers(cache: Any) -> list[Any]:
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


def length_of(layers: list[Any], mask: Tensor | None) -> int:
    lengths = {int(layer.get_seq_length()) for layer in layers if has_keys(layer)}
    if mask is not None:
        lengths.add(mask.shape[-1] - 1)
    if len(lengths) > 1 or (mask is not None and mask.ndim != 2):
        raise CannotRecord("the cache's layers and the attention mask differ in length")
    return max(lengths, default=0)


def common_window(layers: list[Any], config: Any) -> int | None:
    """Some models leave it to the cache to forget old tokens, and their masks have no window."""
    windows = {getattr(layer, "sliding_window", None) for layer in layers if has_keys(layer)}
    is_chunked = getattr(config, "attention_chunk_size", None) is not None
    return windows.pop() if len(windows) == 1 and not is_chunked else None
