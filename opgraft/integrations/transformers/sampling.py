"""Picks tokens as transformers' usual logits processors would, without sorting the vocabulary.

Their values are arguments, so none of them compiles anything. On a GPU the host does not wait.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import transformers as hf
from numpy.typing import NDArray
from torch import Tensor

from opgraft.integrations.transformers.replay import CAPTURE

_NEVER = 2**31 - 1
_WARPERS: dict[type, str] = {
    hf.TemperatureLogitsWarper: "temperature",
    hf.TopKLogitsWarper: "top_k",
    hf.TopPLogitsWarper: "top_p",
    hf.MinPLogitsWarper: "min_p",
}
"""In the order in which transformers applies them, each with its attribute."""


@dataclass
class Settings:
    samples: bool
    temperature: float = 1.0
    top_k: int = _NEVER
    top_p: float = 1.0
    min_p: float = 0.0
    bans: list[tuple[Tensor, int]] = field(default_factory=list)
    """Tokens, and the length from which on they are allowed."""
    repetition: Any = None
    """transformers' processor of the repetition penalty, if there is one."""

    @property
    def penalty(self) -> float:
        return float(self.repetition.penalty) if self.repetition else 1.0


def settings_of(processors: Sequence[Any], samples: bool, length: int) -> Settings | None:
    """None if one is of another kind, or out of the usual order."""
    settings, warpers = Settings(samples), [*_WARPERS]
    for processor in processors:
        kind, is_unwarped = type(processor), len(warpers) == len(_WARPERS)
        if kind in warpers:
            fills = getattr(processor, "filter_value", -math.inf) != -math.inf
            if fills or getattr(processor, "min_tokens_to_keep", 1) != 1:
                return None
            setattr(settings, _WARPERS[kind], getattr(processor, _WARPERS[kind]))
            warpers = warpers[warpers.index(kind) + 1 :]
        elif not is_unwarped:
            return None
        elif kind is hf.RepetitionPenaltyLogitsProcessor and not settings.repetition:
            ignored = processor.prompt_ignore_length
            if ignored is not None and torch.as_tensor(ignored).max() > length:
                return None
            settings.repetition = processor
        elif kind is hf.MinLengthLogitsProcessor:
            settings.bans.append((processor.eos_token_id, processor.min_length))
        elif kind is hf.MinNewTokensLengthLogitsProcessor:
            until = processor.prompt_length_to_skip + processor.min_new_tokens
            settings.bans.append((processor.eos_token_id, until))
        elif kind is hf.SuppressTokensLogitsProcessor:
            settings.bans.append((processor.suppress_tokens, _NEVER))
        elif kind is hf.SuppressTokensAtBeginLogitsProcessor and processor.begin_index <= length:
            settings.bans.append((processor.begin_suppress_tokens, processor.begin_index + 1))
        else:
            return None
    return settings


class Sampler:
    """For one call of `generate` from the text `ids` on. A row that cannot be sampled gets -1."""

    def __init__(self, settings: Settings, ids: Tensor, logits: Tensor) -> None:
        self._settings, self._length, device = settings, ids.shape[1], logits.device
        vocabulary = logits.shape[1]
        self._seen = torch.zeros(logits.shape, dtype=torch.bool, device=device)
        if settings.repetition:  # It knows best which tokens of the prompt count.
            ones = torch.ones(logits.shape, dtype=torch.float32, device=ids.device)
            self._seen.copy_(settings.repetition(ids, ones) != 1)
        # Ids outside the vocabulary go to a last place, which nothing reads.
        self._allowed_from = torch.zeros(vocabulary + 1, dtype=torch.int32, device=device)
        for tokens, length in sorted(settings.bans, key=lambda ban: ban[1]):
            places = tokens.flatten().to(device, torch.int64).clamp(-1, vocabulary)
            self._allowed_from.index_fill_(0, places, min(length, _NEVER))
        if device.type == "cpu":
            self._banned = np.flatnonzero(self._allowed_from.numpy()[:-1])
        self._generator = None
        if settings.samples:
            # With one of its own, a step that is run ahead leaves torch's state alone.
            with CAPTURE:
                seed = int(torch.randint(2**62, (), device=device))
            self._generator = torch.Generator(device).manual_seed(seed)

    def __call__(self, logits: Tensor) -> Tensor:
        uniform = None
        if self._generator:
            uniform = torch.rand(
                len(logits), generator=self._generator, device=logits.device, dtype=torch.float32
            )
        pick = self._on_gpu if logits.is_cuda else self._on_cpu
        tokens = pick(logits, uniform)
        self._length += 1
        return tokens

    def _on_gpu(self, logits: Tensor, uniform: Tensor | None) -> Tensor:
        from opgraft.kernels.triton import sampling

        s, (rows, vocabulary) = self._settings, logits.shape
        scratch = logits.new_empty(rows, sampling.scratch_size(vocabulary), dtype=torch.float32)
        tokens = logits.new_empty(rows, dtype=torch.int64)
        scoring = self._length, s.penalty, float(s.temperature)
        picking = int(s.samples), min(s.top_k, vocabulary), s.top_p, float(s.min_p)
        with torch.accelerator.device_index(logits.device.index):
            sampling.score_rows(
                logits.contiguous(), self._seen, self._allowed_from, scratch, *scoring
            )
            sampling.pick_tokens(
                scratch, scratch if uniform is None else uniform, self._seen, tokens, *picking
            )
        return tokens

    def _on_cpu(self, logits: Tensor, uniform: Tensor | None) -> Tensor:
        settings, seen = self._settings, self._seen.numpy()
        scores = logits.to(torch.float32, copy=True).numpy()
        if settings.repetition:
            repeated, penalty = scores[seen], np.float32(settings.penalty)
            scores[seen] = np.where(repeated < 0, repeated * penalty, repeated / penalty)
        if len(banned := self._banned):
            scores[:, banned[self._allowed_from.numpy()[banned] > self._length]] = -np.inf
        if uniform is None:
            tokens = scores.argmax(1)
        else:
            scores /= np.float32(settings.temperature)
            draws = zip(scores, uniform.tolist(), strict=True)
            tokens = np.array([_draw(row, number, settings) for row, number in draws])
        if settings.repetition:
            seen[np.arange(len(tokens)), tokens] = True
        return torch.from_numpy(tokens)


def _draw(scores: NDArray[np.float32], uniform: float, settings: Settings) -> int:
    if not np.isfinite(top := scores.max()):
        return -1
    rank = len(scores) - settings.top_k
    tokens = np.flatnonzero(scores >= (np.partition(scores, rank)[rank] if rank > 0 else -np.inf))
    weights = np.exp(scores[tokens] - top)
    if settings.top_p < 1:
        ordered = np.sort(weights)[::-1]
        sums = np.cumsum(ordered, dtype=np.float64)
        count = int(np.searchsorted(sums, settings.top_p * sums[-1])) + 1
        # Of those that tie at the edge, transformers keeps the last.
        tied = np.flatnonzero(weights == ordered[count - 1])
        weights[weights < ordered[count - 1]] = 0
        weights[tied[: max(np.count_nonzero(weights) - count, 0)]] = 0
    weights[weights < settings.min_p] = 0
    sums = np.cumsum(weights, dtype=np.float64)
    return int(tokens[np.searchsorted(sums, uniform * sums[-1], side="right")])
