"""A lean decode loop for an unmodified transformers model.

`generate` spends more time in Python than a small model spends in kernels. Here a step samples its
own token and leaves it on the device, so the host only has to launch the next step.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import StaticCache, StaticLayer

Step = Callable[[], None]

STEPS_BETWEEN_SYNCS = 16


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


def sample(logits: Tensor, temperature: float) -> Tensor:
    scores = logits.float()
    if temperature:
        # With Gumbel noise, the largest score is a draw from the softmax.
        scores = scores / temperature - (-torch.rand_like(scores).log()).log()
    # This is argmax, for which Inductor would give a whole row to one GPU thread block.
    ids = torch.arange(scores.shape[-1], device=scores.device)
    return torch.where(scores == scores.amax(-1, keepdim=True), ids, ids[-1]).amin(-1, keepdim=True)


class DecodeLoop:
    """Continues `batch` unpadded prompts, up to `length` tokens in all. Temperature 0 is greedy.

    `compiler` is `torch.compile` with any arguments. `capture` records the step in one CUDA graph,
    which skips torch.compile's guards: use it with a mode that has no CUDA graphs of its own.
    """

    @torch.no_grad()
    def __init__(
        self,
        model: Any,
        compiler: Callable[[Step], Step] = lambda step: step,
        *,
        batch: int = 1,
        length: int = 256,
        temperature: float = 0.0,
        capture: bool = False,
    ) -> None:
        self.model, self.temperature, self.cache = model, temperature, static_cache(model, length)
        self.with_cache = cache_argument(model, self.cache)
        self.tokens = torch.zeros(batch, length, dtype=torch.int64, device=model.device)
        self.newest, self.position = self.tokens.new_zeros(batch, 1), self.tokens.new_zeros(1)
        for state in (self.tokens, self.newest, self.position):
            torch._dynamo.mark_static_address(state)

        self._start(self.newest.clone())  # The cache is allocated by its first use.
        self.step = compiler(self._step)
        self.step()
        if capture:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                self.step()
            self.step = graph.replay

    @torch.no_grad()
    def generate(self, prompt: Tensor, count: int, end_token: int | None = None) -> Tensor:
        """Up to `count` new tokens a row. Rows that end early are padded with `end_token`."""
        (batch, start), room = prompt.shape, self.tokens.shape
        if batch != room[0] or not 0 < count <= room[1] - start:
            raise ValueError(f"{batch} x ({start} + {count}) tokens do not fit {tuple(room)}")
        self._start(prompt)
        new = self.tokens[:, start : start + count]
        for made in range(1, count):
            due = end_token is not None and made % STEPS_BETWEEN_SYNCS == 0
            if due and (new[:, :made] == end_token).any(1).all():
                break
            self.step()
        if end_token is None:
            return new.clone()
        ended = (new == end_token).cumsum(1) > 0
        return new.masked_fill(ended, end_token)[:, : int((~ended).sum(1).max()) + 1]

    def _start(self, prompt: Tensor) -> None:
        self.cache.reset()
        self.position.fill_(prompt.shape[1])
        self._advance(prompt)

    def _step(self) -> None:
        self._advance(self.newest)

    def _advance(self, ids: Tensor) -> None:
        logits = self.model(ids, **self.with_cache, logits_to_keep=1).logits
        token = sample(logits[:, -1], self.temperature)
        self.newest.copy_(token)
        self.tokens.index_copy_(1, self.position, token)
        self.position.add_(1)
