"""One decode step at a fixed position, as a contender."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Sequence
from typing import Any

import torch
from checks import ModelInFloat64, require_accurate
from contest import Contender, compile_arguments
from language_models import Model, random_tokens
from torch import Tensor
from transformers import EncoderDecoderCache, StaticCache, StaticLayer
from transformers.pytorch_utils import Conv1D

from opgraft.targets.detect import resolve_target

STALE = 50.0
"""What the cache holds before a checked step, so that a place it does not write shows."""


def static_cache(model: Any, length: int) -> StaticCache:
    """Every layer keeps `length` tokens, and the mask applies any sliding window.

    transformers' sliding layers count tokens in Python, which a replayed step would not do.
    """
    cache = StaticCache(model.config, max_cache_len=length)
    cache.layers = [StaticLayer(length) if layer.is_sliding else layer for layer in cache.layers]
    return cache


def cache_argument(model: Any, cache: Any) -> dict[str, Any]:
    """transformers is renaming it, and `forward` would drop the wrong name without an error."""
    is_renamed = "cache" in inspect.signature(type(model).forward).parameters
    return {"cache" if is_renamed else "past_key_values": cache}


def in_every_layer(model: Any, patterns: Sequence[str]) -> dict[str, int]:
    return dict.fromkeys(patterns, model.config.num_hidden_layers)


class Step(Contender):
    """Writes the last `tokens` places of a full cache, again and again."""

    def __init__(
        self,
        shape: Model,
        batch: int,
        length: int,
        tokens: int,
        patterns: Sequence[str],
        backend: str,
    ) -> None:
        super().__init__(backend, shape.device)
        model = shape.build()
        self.cache, self.ids = static_cache(model, length), random_tokens(model, batch, tokens)
        torch._dynamo.mark_static_address(self.ids)
        (self.keyword,) = cache_argument(model, self.cache)
        self.encoded = _encoded(model, batch)
        self.given = self._arguments(self.cache)
        model(random_tokens(model, batch, length), **self.given, logits_to_keep=1)
        self._rewind(self.cache)
        with ModelInFloat64():
            exact = self._results(model, widened(self.cache))
        eager = self._results(model, self.cache)
        self.forward = torch.compile(model, **compile_arguments(backend, self.device))
        self.warm_up(in_every_layer(model, patterns))
        results = self._results(self.forward, self.cache)
        self.facts["error"] = require_accurate(results, eager, exact)
        self.facts["bytes_read"] = _bytes_read(model, self.cache, self.encoded)

    def run(self) -> Tensor:
        return self._logits(self.forward, self.cache)

    def _arguments(self, cache: Any) -> dict[str, Any]:
        if self.encoded is None:
            return {self.keyword: cache}
        states, crossed = self.encoded
        is_wide = cache is not self.cache
        both = EncoderDecoderCache(cache, widened(crossed) if is_wide else crossed)
        return {self.keyword: both, "encoder_outputs": (states,)}

    def _logits(self, forward: Any, cache: Any) -> Tensor:
        given = self.given if cache is self.cache else self._arguments(cache)
        logits = forward(self.ids, **given, logits_to_keep=self.ids.shape[1]).logits
        self._rewind(cache)
        return logits

    def _rewind(self, cache: Any) -> None:
        torch._foreach_sub_([layer.cumulative_length for layer in cache.layers], self.ids.shape[1])

    def _results(self, forward: Any, cache: Any) -> list[Tensor]:
        """The logits, and the keys and values that the step wrote over stale ones."""
        parts = (part for layer in cache.layers for part in (layer.keys, layer.values))
        slots = [part[:, :, -self.ids.shape[1] :].fill_(STALE) for part in parts]
        logits = self._logits(forward, cache)
        return [result.to("cpu", copy=True) for result in (logits, torch.stack(slots))]


def widened(cache: Any) -> Any:
    wide = copy.deepcopy(cache)
    for layer in wide.layers:
        layer.keys, layer.values = layer.keys.double(), layer.values.double()
    return wide


def _encoded(model: Any, batch: int) -> tuple[Tensor, StaticCache] | None:
    """An encoder's random result, and a cache for its keys and values, if the model takes one."""
    if not (length := getattr(model.config, "max_source_positions", 0)):
        return None
    states = torch.randn(batch, length, model.config.hidden_size, device=model.device)
    return states.to(model.dtype), static_cache(model, length)


def _bytes_read(model: Any, cache: Any, encoded: tuple[Tensor, Any] | None) -> int:
    """An embedding table counts only where it is the output layer too."""
    # The layers that project an encoder's result ran once, before the first step.
    idle = ("encoder_attn.k_proj", "encoder_attn.v_proj")
    weights = (
        module.weight
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear | Conv1D) and not name.endswith(idle)
    )
    layers = [*cache.layers, *(encoded[1].layers if encoded else ())]
    cached = (part for layer in layers for part in (layer.keys, layer.values))
    return sum(tensor.nbytes for tensor in (*weights, *cached))


def nominal_bytes_a_second() -> float | None:
    rate = resolve_target("host", [torch.device("cuda", 0)]).limits.bandwidth_gb_s
    return rate and rate * 1e9
