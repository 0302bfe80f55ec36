"""The decoding loop that `generate` calls through `custom_generate`, in place of its own."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
import transformers as hf
from torch import Tensor

from opgraft.common.messages import warn_of_failure
from opgraft.integrations.transformers.decoder import Decoder
from opgraft.integrations.transformers.replay import CAPTURE
from opgraft.integrations.transformers.sampling import Sampler, settings_of
from opgraft.integrations.transformers.stock import StockDecoder, is_users, pad_token

_RUN_AHEAD_ON = ("cuda",)
_ON_THE_HOST = (
    hf.MaxLengthCriteria,
    hf.MaxTimeCriteria,
    hf.EosTokenCriteria,
    hf.StopStringCriteria,
)


class _Text:
    """What has been generated so far, as the host knows it. It alone decides when a row ends."""

    def __init__(self, ids: Tensor, criteria: Any, config: Any, streamer: Any) -> None:
        self.ids, self._device, self._streamer = ids.cpu(), ids.device, streamer
        self._criteria = criteria
        self._on_the_host = all(type(criterion) in _ON_THE_HOST for criterion in criteria)
        self._limits = _limits_of(criteria)
        has_end = any(hasattr(criterion, "eos_token_id") for criterion in criteria)
        self._pad = pad_token(config) if has_end else None
        self._ended, self.ended_rows = torch.zeros(len(ids), dtype=torch.bool, device="cpu"), 0

    def on_device(self) -> Tensor:
        return self.ids.to(self._device, non_blocking=True)

    def padded(self, tokens: Tensor) -> Tensor:
        if self._pad is None or not self.ended_rows:
            return tokens
        return tokens.masked_fill(self._ended.to(tokens.device, non_blocking=True), self._pad)

    def add(self, tokens: Tensor, scores: tuple[Tensor, ...] | None) -> None:
        if min(numbers := tokens.tolist()) < 0:
            raise RuntimeError("cannot sample: the scores hold inf or nan, or allow no token")
        self.ids = torch.cat([self.ids, tokens[:, None]], 1)
        length, ends = self._limits
        if self.ids.shape[1] >= length or not ends.isdisjoint(numbers):
            ended = self._criteria(self.ids if self._on_the_host else self.on_device(), scores)
            self._ended = self._ended | ended.cpu()
            self.ended_rows = int(self._ended.sum())
        if self._streamer is not None:
            self._streamer.put(tokens.clone())


def _limits_of(criteria: Any) -> tuple[float, set[int]]:
    """The criteria have nothing to say before that length, except about those tokens.

    On a CPU, asking them takes 2% of a small model's step.
    """
    length, ends = math.inf, set[int]()
    for criterion in criteria:
        if type(criterion) is hf.EosTokenCriteria:
            ends.update(criterion.eos_token_id.flatten().tolist())
        elif type(criterion) is hf.MaxLengthCriteria:
            length = min(length, criterion.max_length, criterion.max_position_embeddings or length)
        else:
            length = 0
    return length, ends


class _Processors:
    """Any logits processors, as the stock loop calls them. They may have state: none runs ahead."""

    def __init__(self, processors: Any, config: Any, text: _Text) -> None:
        self._processors, self._samples, self._text = processors, config.do_sample, text
        records = config.return_dict_in_generate
        self.scores: tuple[Tensor, ...] | None = () if records and config.output_scores else None
        self.logits: tuple[Tensor, ...] | None = () if records and config.output_logits else None

    def __call__(self, logits: Tensor) -> Tensor:
        ids = self._text.on_device()
        logits = logits.to(ids.device, torch.float32, copy=True)
        scores: Tensor = self._processors(ids, logits)
        if self.scores is not None:
            self.scores += (scores,)
        if self.logits is not None:
            self.logits += (logits,)
        if not self._samples:
            return scores.argmax(-1)
        with CAPTURE:
            return torch.multinomial(scores.softmax(-1), 1)[:, 0]


def decode(
    stock: StockDecoder,
    decoder_for: Callable[[float, bool], Decoder],
    processors: Any,
    criteria: Any,
    streamer: Any,
) -> Any:
    """`decoder_for` takes the most steps after the prompt, and whether to watch the model."""
    prompt, config = stock.ids, stock.config
    text = _Text(prompt, criteria, config, streamer)
    most = math.inf if criteria.max_length is None else criteria.max_length - prompt.shape[1] - 1
    # The caller's own processors and criteria may change the model, or read the caller's cache.
    homes = (type(callback).__module__ for callback in (*processors, *criteria))
    has_callbacks = not all(home.startswith("transformers.") for home in homes)
    decoder, general = decoder_for(most, has_callbacks), _Processors(processors, config, text)
    settings = settings_of(processors, config.do_sample, prompt.shape[1])
    if general.scores is not None or general.logits is not None:
        settings = None
    shows_cache = has_callbacks and is_users(stock.cache)
    keeps_cache = config.return_dict_in_generate or is_users(stock.cache)
    sampler: Sampler | None = None

    def after(tokens: Tensor) -> Tensor:
        """Until the step is replayed, even the random draws are those of the stock loop."""
        nonlocal sampler, settings
        logits = decoder.logits_after(tokens)
        if shows_cache:
            decoder.update_cache()
        if sampler:
            return sampler(logits)
        if settings and decoder.is_replaying:
            try:
                tokens = (new := Sampler(settings, text.on_device(), logits))(logits)
            except Exception as error:
                if decoder.strict:
                    raise
                settings = None
                warn_of_failure(error, "transformers' own processors pick the tokens")
            else:
                sampler = new
                return tokens
        return general(logits)

    runs_ahead = stock.model.device.type in _RUN_AHEAD_ON and not shows_cache
    tokens = general(stock.prefill())
    with stock.decoding():
        while True:
            fetched, following = _fetch(tokens), None
            # The GPU takes the next step while the host looks at this one's tokens.
            if runs_ahead and sampler and decoder.can_run_ahead(keeps_cache):
                following = after(tokens)
            text.add(fetched(), general.scores)
            if text.ended_rows == len(prompt):
                break
            if decoder.stop_if_changed(ahead=int(following is not None)):
                following = sampler = None
            tokens = text.padded(after(tokens) if following is None else following)
    if keeps_cache:
        decoder.update_cache(unwanted=int(following is not None))
    if streamer is not None:
        streamer.end()
    if not config.return_dict_in_generate:
        return text.on_device()
    return stock.output(text.on_device(), scores=general.scores, logits=general.logits)


def _fetch(tokens: Tensor) -> Callable[[], Tensor]:
    """Starts their copy to the host. The result waits for that alone, and not for later work."""
    if not tokens.is_cuda:
        return lambda: tokens
    copy = tokens.to("cpu", non_blocking=True)
    done = torch.cuda.current_stream(tokens.device).record_event()

    def wait() -> Tensor:
        done.synchronize()
        return copy

    return wait
