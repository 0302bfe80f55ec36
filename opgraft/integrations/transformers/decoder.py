"""Takes one call of `generate` from tokens to logits: by replays where it can, or as stock does."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from opgraft.common.messages import warn_once
from opgraft.common.rounding import ceil_div, power_of_two_at_least
from opgraft.hosts.fx.recording import CannotRecord
from opgraft.integrations.transformers.inputs import CAPACITY, StepInputs
from opgraft.integrations.transformers.model_state import ModelState, hook_in
from opgraft.integrations.transformers.replay import Workspace
from opgraft.integrations.transformers.rope import steps_alike
from opgraft.integrations.transformers.steps import Step, Steps, failure
from opgraft.integrations.transformers.stock import StockDecoder, loops_over_experts

_LEAST_CAPACITY, _MOST_RESERVED, _ROWS_STEP = 256, 512, 32
_EAGER_EXPERTS = (
    '. Its experts run in a Python loop: load it with experts_implementation="grouped_mm", '
    'or call set_experts_implementation("grouped_mm")'
)


def warn_of_stock(reason: str) -> None:
    warn_once(f"generate runs without the compiled step, since {reason}.")


def rows_for(batch: int) -> int:
    return min(power_of_two_at_least(batch), ceil_div(batch, _ROWS_STEP) * _ROWS_STEP)


def capacity_for(tokens: int) -> int:
    """At most half as much again, so that a growing text is moved only a few times."""
    step = max(power_of_two_at_least(tokens) // 4, _LEAST_CAPACITY)
    return ceil_div(tokens, step) * step


@dataclass
class _Replays:
    """Steps on one load of the buffers."""

    step: Callable[[], Tensor]
    inputs: StepInputs
    tensors: list[Tensor]
    most: int
    is_unchanged: Callable[[], bool] | None
    weights: list[Tensor]
    """A CUDA graph has only their addresses, and a model may drop one, as LongRoPE does."""
    fed: list[Tensor] = field(default_factory=list)
    stored: int = 0
    """How many of them the stock loop's state has."""


class Decoder:
    def __init__(
        self,
        stock: StockDecoder,
        steps: Steps,
        workspace: Workspace,
        most_steps: float,
        watches: bool,
    ) -> None:
        """It `watches` the model if the caller's own code runs between the steps."""
        self._stock, self._steps, self._workspace = stock, steps, workspace
        self._left, self._watches, self._is_stock = most_steps, watches, False
        self._replays: _Replays | None = None
        self.strict = steps.compiler.options.strict

    @property
    def is_replaying(self) -> bool:
        return self._replays is not None

    def can_run_ahead(self, keeps_cache: bool) -> bool:
        """Whether the next step is a replay, which leaves no trace if its token is not wanted."""
        if not (replays := self._replays) or len(replays.fed) == replays.most:
            return False
        return not ((keeps_cache or self._watches) and replays.inputs.is_recurrent)

    def logits_after(self, tokens: Tensor) -> Tensor:
        """The next call may overwrite them."""
        if not self._replays or len(self._replays.fed) == self._replays.most:
            self.update_cache()
            self._stock.append(tokens[:, None])
            self._replays = None  # It would keep the old buffers alive beside larger ones.
            if not self._is_stock:
                self._replays = self._try_replays()
        self._left -= 1
        if not (replays := self._replays):
            return self._stock.step(may_compile=self._is_stock)
        replays.fed.append(tokens)
        batch, ids = len(tokens), replays.tensors[0]
        # A row that could not be sampled has -1, which the host is yet to see.
        torch.clamp(tokens.to(ids), min=0, out=ids[:batch, 0])
        return replays.step()[:batch, -1]

    def stop_if_changed(self, ahead: int) -> bool:
        """If the model has changed, it takes back the steps that ran `ahead`, and says so."""
        if not (replays := self._replays) or not replays.is_unchanged or replays.is_unchanged():
            return False
        self.update_cache(ahead)
        self._replays, self._left = None, self._left + ahead
        return True

    def update_cache(self, unwanted: int = 0) -> None:
        """Brings the stock loop's state up to date, but for the last `unwanted` steps."""
        if (replays := self._replays) and (end := len(replays.fed) - unwanted) > replays.stored:
            replays.inputs.store(replays.tensors, replays.stored, end)
            if tokens := replays.fed[max(replays.stored, 1) : end]:  # It began with the first.
                self._stock.append(torch.stack(tokens, 1))
            self._stock.skip(end - replays.stored)
            replays.stored = end

    def _try_replays(self) -> _Replays | None:
        try:
            with torch.inference_mode(False), torch.no_grad():
                return self._start_replays()
        except CannotRecord as error:
            reason = str(error) + _EAGER_EXPERTS * loops_over_experts(self._stock.model)
        except torch.OutOfMemoryError:
            reason = "there is no memory for a cache of fixed size"
        except Exception as error:
            if self.strict:
                raise
            reason = failure(error)
        self._is_stock = True
        warn_of_stock(reason)
        return None

    def _start_replays(self) -> _Replays | None:
        stock, state = self._stock, ModelState(self._stock.model)
        if self._watches and (hook := hook_in(stock.model)):
            raise CannotRecord(hook)
        lengths = [stock.ids.shape[1]]
        if (positions := stock.arguments.get("position_ids")) is not None:
            lengths.append(int(positions[..., -1].max()) + 1)
        config = stock.model.config.get_text_config(decoder=True)
        if not (most := min(steps_alike(config, state.modules, lengths), self._left)):
            return None
        inputs = StepInputs(stock, rows_for(len(stock.ids)))
        # A PEFT prompt's tokens are only in the cache.
        if not (most := min(steps_alike(config, state.modules, [inputs.position + 1]), most)):
            return None
        capacity = capacity_for(inputs.position + int(min(most, _MOST_RESERVED)))
        sizes = {CAPACITY: capacity, **inputs.sizes}
        most = int(min(most, capacity - inputs.position))
        tensors = self._workspace.tensors(inputs.buffers, sizes)

        def loaded(step: Step) -> Callable[[], Tensor]:
            self._load(inputs, tensors)
            return step.bound(sizes, tensors, state)

        def ready(step: Step) -> Callable[[], Tensor]:
            if inputs.device.type != "cuda":
                return loaded(step)
            key = step, *sizes.values()
            addresses = [tensor.data_ptr() for tensor in step.tensors_read(state)]
            if not (captured := self._workspace.captured(key, addresses)):
                captured = self._workspace.capture(key, addresses, loaded(step))
            self._load(inputs, tensors)
            return captured

        step = self._steps.find(state, inputs, sizes)
        step = step or self._steps.add(stock, state, inputs, sizes, ready, min(most, 2))
        is_unchanged = state.watch() if self._watches else None
        # An alias keeps the memory even if a parameter's `data` is replaced.
        weights = [tensor.detach() for tensor in step.tensors_read(state)]
        return _Replays(ready(step), inputs, tensors, most, is_unchanged, weights)

    def _load(self, inputs: StepInputs, tensors: list[Tensor]) -> None:
        self._workspace.zero()
        inputs.load(tensors)
