"""transformers' own way from one token to the next. The private names that we use are here."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import types
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationMixin
from transformers.generation import utils
from transformers.integrations import moe
from transformers.utils import ModelOutput


class StockDecoder:
    """The state of the stock loop: `ids` so far, and the `arguments` for the next forward."""

    def __init__(
        self, model: Any, config: Any, ids: Tensor, arguments: dict[str, Any], mode: Any
    ) -> None:
        """`mode` is a context around each forward that is not compiled."""
        self.model, self.config, self.ids, self.arguments = model, config, ids, arguments
        self._mode = mode

    @property
    def cache(self) -> Any:
        return self.arguments.get(cache_name(self.arguments))

    def prefill(self) -> Tensor:
        with self._mode:
            return self._took(self.model._prefill(self.ids, self.config, self.arguments))

    def append(self, tokens: Tensor) -> None:
        self.ids = torch.cat([self.ids, tokens.to(self.ids.device)], -1)

    def inputs(self) -> dict[str, Any]:
        """For the forward on the last of `ids`."""
        inputs = self.model.prepare_inputs_for_generation(
            self.ids, next_sequence_length=1, **self.arguments
        )
        return {**inputs, "return_dict": True}

    def step(self, may_compile: bool = False) -> Tensor:
        """With a static cache, transformers compiles the forward by itself."""
        if may_compile and self.model._valid_auto_compile_criteria(self.arguments, self.config):
            return self._took(
                self.model.get_compiled_call(self.config.compile_config)(**self.inputs())
            )
        with self._mode:
            return self._took(self.model(**self.inputs()))

    def skip(self, count: int) -> None:
        """Past so many steps that something else has taken, and written into the cache."""
        self._update(ModelOutput(), num_new_tokens=count)

    def fork(self) -> StockDecoder:
        cache = {cache_name(self.arguments): copy.deepcopy(self.cache)}
        return StockDecoder(self.model, self.config, self.ids, self.arguments | cache, self._mode)

    def decoding(self) -> contextlib.AbstractContextManager[None]:
        """transformers 5.17 picks another implementation of experts after the prompt."""
        return getattr(self.model, "_optimize_model_for_decode", contextlib.nullcontext)()

    def output(self, sequences: Any, **recorded: Any) -> ModelOutput:
        is_pair = self.model.config.is_encoder_decoder
        kind = utils.GenerateEncoderDecoderOutput if is_pair else utils.GenerateDecoderOnlyOutput
        name = cache_name(dict.fromkeys(field.name for field in dataclasses.fields(kind)))
        return kind(sequences=sequences, **recorded, **{name: self.cache})

    def _took(self, outputs: Any) -> Tensor:
        self._update(outputs)
        logits: Tensor = outputs.logits[:, -1]
        return logits.clone(memory_format=torch.contiguous_format)

    def _update(self, outputs: Any, **count: int) -> None:
        is_pair = self.model.config.is_encoder_decoder
        self.arguments = self.model._update_model_kwargs_for_generation(
            outputs, self.arguments, is_encoder_decoder=is_pair, **count
        )


def cache_name(arguments: dict[str, Any]) -> str:
    """It differs between models, and between versions of transformers."""
    return next((name for name in utils.ALL_CACHE_NAMES if name in arguments), "")


def is_users(cache: Any) -> bool:
    return bool(getattr(cache, "_is_user_defined", False))


def pad_token(config: Any) -> int:
    return int(config._pad_token_tensor)


def has_own_loop(model: Any) -> bool:
    return bool(type(model)._sample is not GenerationMixin._sample)


def has_experts(module: Any) -> bool:
    return hasattr(module, "_apply_gate")


def run_grouped(experts: Any, stacks: dict[str, Tensor], *args: Any, **kwargs: Any) -> Any:
    """The module's result under `grouped_mm`, with `stacks` in place of its own."""
    members = {**vars(experts), **dict(experts.named_children()), **stacks}
    stand_in: Any = types.SimpleNamespace(**members, _apply_gate=experts._apply_gate)
    return moe.grouped_mm_experts_forward(stand_in, *args, **kwargs)


def loops_over_experts(model: Any) -> bool:
    configs = (getattr(m, "config", None) for m in model.modules() if has_experts(m))
    return any(getattr(config, "_experts_implementation", None) == "eager" for config in configs)


def is_sharded(model: Any) -> bool:
    """Whether its ranks must take their steps together."""
    managed = utils.is_deepspeed_zero3_enabled() or utils.is_fsdp_managed_module(model)
    return bool(managed or (getattr(model, "_tp_size", None) or 1) > 1)
