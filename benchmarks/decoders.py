"""Three ways to decode: one step at a fixed position, the lean loop, and `generate`."""

from __future__ import annotations

import copy
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from checks import ModelInFloat64, require_accurate, require_greedy
from contest import Contender, compile_arguments
from language_models import Model, random_tokens
from timing import seconds
from torch import Tensor
from transformers import CompileConfig

from opgraft.targets.detect import resolve_target

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from decode_loop import DecodeLoop, cache_argument, static_cache

PROMPT_TOKENS, NEW_TOKENS, LOOP_CACHE = 32, 128, 256
WITHOUT_GRAPHS = {"reduce-overhead": "default", "max-autotune": "max-autotune-no-cudagraphs"}
STALE = 50.0
"""What the cache holds before a checked step, so that a place it does not write shows."""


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
        model(random_tokens(model, batch, length), **{self.keyword: self.cache}, logits_to_keep=1)
        self._rewind(self.cache)
        with ModelInFloat64():
            exact = self._results(model, _widened(self.cache))
        eager = self._results(model, self.cache)
        self.forward = torch.compile(model, **compile_arguments(backend, self.device))
        self.warm_up(in_every_layer(model, patterns))
        results = self._results(self.forward, self.cache)
        self.facts["error"] = require_accurate(results, eager, exact)
        self.facts["bytes_read"] = _bytes_read(model, self.cache)

    def run(self) -> Tensor:
        return self._logits(self.forward, self.cache)

    def _logits(self, forward: Any, cache: Any) -> Tensor:
        logits = forward(self.ids, **{self.keyword: cache}, logits_to_keep=1).logits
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


def _widened(cache: Any) -> Any:
    wide = copy.deepcopy(cache)
    for layer in wide.layers:
        layer.keys, layer.values = layer.keys.double(), layer.values.double()
    return wide


def _bytes_read(model: Any, cache: Any) -> int:
    """An embedding table counts only where it is the output layer too."""
    weights = (module.weight for module in model.modules() if isinstance(module, torch.nn.Linear))
    cached = (part for layer in cache.layers for part in (layer.keys, layer.values))
    return sum(tensor.nbytes for tensor in (*weights, *cached))


def nominal_bytes_a_second() -> float | None:
    rate = resolve_target("host", [torch.device("cuda", 0)]).limits.bandwidth_gb_s
    return rate and rate * 1e9


class Generator(Contender):
    """Makes greedy tokens. The time for the prompt and the first token is taken off."""

    def __init__(self, shape: Model, backend: str) -> None:
        super().__init__(backend, shape.device)
        self.model = shape.build()
        self.prompt = random_tokens(self.model, 1, PROMPT_TOKENS)

    def generate(self, count: int) -> Tensor:
        raise NotImplementedError

    def run(self) -> Tensor:
        return self.generate(4)

    def check(self, patterns: Sequence[str]) -> None:
        self.warm_up(in_every_layer(self.model, patterns))
        self.facts.pop("peak_bytes", None)  # It is the uncompiled prompt's.
        tokens = self.generate(1 + NEW_TOKENS)
        seen = torch.cat([self.prompt, tokens[:, :-1]], 1)
        forward = partial(self.model, seen, use_cache=False, logits_to_keep=1 + NEW_TOKENS)
        with ModelInFloat64():
            exact = forward().logits
        require_greedy(tokens, forward().logits, exact)

    def ms(self) -> float:
        first, all_ = (seconds(partial(self.generate, n), self.device) for n in (1, 1 + NEW_TOKENS))
        return (all_ - first) / NEW_TOKENS * 1e3


class LeanLoop(Generator):
    def __init__(self, shape: Model, patterns: Sequence[str], backend: str) -> None:
        super().__init__(shape, backend)
        arguments, capture = compile_arguments(backend, self.device), self.device == "cuda"
        if capture and backend == "opgraft":
            arguments["options"] = {"policy": "always", "strict": True}
        elif capture and backend in WITHOUT_GRAPHS:
            arguments["mode"] = WITHOUT_GRAPHS[backend]
        compiler = partial(torch.compile, **arguments)
        self.loop = DecodeLoop(self.model, compiler, length=LOOP_CACHE, capture=capture)
        self.check(patterns)

    def generate(self, count: int) -> Tensor:
        # No token is -1, so the loop looks for the end and never finds it.
        return self.loop.generate(self.prompt, count, end_token=-1)


class Generate(Generator):
    def __init__(self, shape: Model, patterns: Sequence[str], backend: str) -> None:
        super().__init__(shape, backend)
        self.cache = static_cache(self.model, LOOP_CACHE)
        self.options = {"do_sample": False, "eos_token_id": None}
        self.options |= cache_argument(self.model, self.cache)
        if backend != "eager":
            config = CompileConfig(**{"mode": None, **compile_arguments(backend, self.device)})
            config._compile_all_devices = True
            self.options["compile_config"] = config
        self.check(patterns)

    def generate(self, count: int) -> Tensor:
        self.cache.reset()
        ids = self.model.generate(self.prompt, max_new_tokens=count, **self.options)
        return ids[:, PROMPT_TOKENS:]
