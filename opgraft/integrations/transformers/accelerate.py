"""Puts our `generate` on a model, and decides for each call whether it takes the compiled step."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers import GenerationMixin, StoppingCriteriaList, StopStringCriteria
from transformers.generation import GenerationMode

from opgraft.common.messages import warn_once
from opgraft.hosts.fx.internals import HAS_TRITON, FakeTensorMode, triton_key
from opgraft.integrations.transformers import stock
from opgraft.integrations.transformers.decoder import Decoder, warn_of_stock
from opgraft.integrations.transformers.loop import decode
from opgraft.integrations.transformers.model_state import ACCELERATOR, hook_in
from opgraft.integrations.transformers.quantised.forwards import keep_packed, restore_forwards
from opgraft.integrations.transformers.quantised.layers import Layers, Subclasses, is_quantised
from opgraft.integrations.transformers.replay import Workspace
from opgraft.integrations.transformers.rope import scaled_ropes
from opgraft.integrations.transformers.steps import Steps
from opgraft.pipeline.options import Options

_NAMES = [*inspect.signature(GenerationMixin.generate).parameters][1:]
_STOCK_ONLY = (
    "assistant_model",
    "custom_generate",
    "disable_compile",
    "output_attentions",
    "output_hidden_states",
    "synced_gpus",
    "token_healing",
)


def accelerate(model: nn.Module, options: Options) -> None:
    # With a CUDA build and no GPU, torch keeps a pointer into the first thread that enters one, and
    # crashes once that thread has ended. `generate` often runs in a short-lived thread.
    with FakeTensorMode():
        pass
    if HAS_TRITON:  # Inductor's cache keys hold a hash of Triton, which takes up to a second.
        threading.Thread(target=triton_key).start()
    generators, notes = _generators(model), keep_packed(model, Layers(options))
    for note in notes:
        warn_once(note)
    for generator in generators:
        kind: Any = type(generator)
        if "generate" in vars(generator) and kind.generate is GenerationMixin.generate:
            warn_of_stock(f"the `generate` of this {kind.__name__} has been replaced")
        if not isinstance(generator, Accelerated):
            generator.__class__ = _accelerated(kind)
        if (known := vars(generator).get(ACCELERATOR)) is None or known.options != options:
            vars(generator)[ACCELERATOR] = Accelerator(options)
        vars(generator)[ACCELERATOR].notes[:] = notes


def restore(model: nn.Module) -> None:
    for generator in _generators(model):
        vars(generator).pop(ACCELERATOR, None)
        if Accelerated in (bases := type(generator).__bases__):
            generator.__class__ = bases[0]
    restore_forwards(model)


def release(model: nn.Module) -> None:
    for generator in _generators(model):
        if accelerator := vars(generator).get(ACCELERATOR):
            accelerator.release()


def _generators(model: nn.Module) -> list[Any]:
    """A wrapper, such as PEFT's, calls the `generate` of a model inside it."""
    modules = model.modules() if isinstance(model, nn.Module) else ()
    if not (found := [module for module in modules if isinstance(module, GenerationMixin)]):
        raise TypeError(
            f"expected a transformers model that can generate, not a {type(model).__name__}. "
            'For any other module, use torch.compile(model, backend="opgraft")'
        )
    return found


class Accelerated(GenerationMixin):
    """Joins a model's bases just before `GenerationMixin`.

    So it also gets the calls of a `generate` of the model's own, such as Whisper's. A function
    among the model's attributes would not, and would keep its weights alive after `del model`.
    """

    @functools.wraps(GenerationMixin.generate)
    def generate(self, *args: Any, **kwargs: Any) -> Any:
        if accelerator := vars(self).get(ACCELERATOR):
            return accelerator.generate(self, args, kwargs)
        return GenerationMixin.generate(cast(Any, self), *args, **kwargs)


@functools.cache
def _accelerated(kind: Any) -> type:
    """It has the name of `kind`, which transformers saves and looks things up by."""
    members = {name: getattr(kind, name) for name in ("__module__", "__qualname__", "__doc__")}
    members["__reduce_ex__"] = lambda self, _: (_empty, (kind,), self.__getstate__())
    return type(kind.__name__, (kind, Accelerated), members)


def _empty(kind: type) -> object:
    return object.__new__(_accelerated(kind))


class Accelerator:
    """What a model's calls share: its steps, and the memory that they run in."""

    def __init__(self, options: Options, notes: Sequence[str] = ()) -> None:
        self.options, self.notes, self._layers = options, [*notes], Layers(options)
        self._steps = Steps(options, self.notes)
        self._idle: list[Workspace] = []
        self._turn = threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model records its own steps."""
        return Accelerator, (self.options, self.notes)

    def release(self) -> None:
        self._idle = []

    def generate(self, model: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        as_stock: Callable[..., Any] = functools.partial(GenerationMixin.generate, model)
        given = dict(zip(_NAMES, args, strict=False))
        if len(given) < len(args) or given.keys() & kwargs.keys():
            return as_stock(*args, **kwargs)  # It raises.
        given |= kwargs
        config = _config_for(model, given)
        # Such a RoPE keeps its frequencies in the model, where a longer text would replace them.
        with self._turn if any(scaled_ropes(model.modules())) else contextlib.nullcontext():
            if reason := _obstacle(model, config, given):
                warn_of_stock(reason)
                return as_stock(**given)
            if config.stop_strings is not None and given.get("tokenizer") is not None:
                given = _with_stop_strings(model, config, given)
            loop = functools.partial(self._decode, given.get("streamer"))
            return as_stock(**given | {"custom_generate": loop})

    def _decode(
        self,
        streamer: Any,
        model: Any,
        input_ids: Tensor,
        /,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **model_kwargs: Any,
    ) -> Any:
        has_subclasses = any(map(is_quantised, model.parameters()))
        mode = Subclasses(self._layers) if has_subclasses else contextlib.nullcontext()
        state = stock.StockDecoder(model, generation_config, input_ids, model_kwargs, mode)
        with self._workspace(model.device) as workspace:
            decoder_for = functools.partial(Decoder, state, self._steps, workspace)
            return decode(state, decoder_for, logits_processor, stopping_criteria, streamer)

    @contextlib.contextmanager
    def _workspace(self, device: torch.device) -> Iterator[Workspace]:
        """Calls that overlap get one each."""
        idle, workspace = self._idle, Workspace(device)
        with contextlib.suppress(IndexError):
            if (last := idle.pop()).device == device:
                workspace = last
        try:
            yield workspace
        finally:
            if device.type == "cuda":  # The next call may be on another stream.
                torch.cuda.current_stream(device).synchronize()
            idle.append(workspace)


def _config_for(model: Any, given: Mapping[str, Any]) -> Any:
    """The call's settings over the model's, as `generate` will merge and then validate them."""
    config = copy.copy(model.generation_config)
    if (own := given.get("generation_config")) is not None:
        vars(config).update({name: value for name, value in vars(own).items() if value is not None})
    vars(config).update({name: value for name, value in given.items() if name in vars(config)})
    return config


def _obstacle(model: Any, config: Any, given: Mapping[str, Any]) -> str | None:
    mode = config.get_generation_mode(given.get("assistant_model"))
    if mode not in (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE):
        return f"the call asks for {mode.value.replace('_', ' ')}"
    if getattr(config, "is_assistant", None):
        return "the model drafts tokens for another"
    for name in _STOCK_ONLY:
        if given.get(name) or getattr(config, name, None):
            return f"the call has {name}"
    if config.use_cache is False or not given.get("use_cache", True):
        return "use_cache is off"
    if config.cache_implementation not in (None, "dynamic", "static", "hybrid"):
        return f"cache_implementation is {config.cache_implementation!r}"
    if model.device.type not in ("cpu", "cuda"):
        return f"the model is on {model.device.type}"
    if stock.has_own_loop(model):
        return f"{type(model).__name__} has a decoding loop of its own"
    return "the model is sharded" if stock.is_sharded(model) else hook_in(model)


def _with_stop_strings(model: Any, config: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """`generate` drops the tokenizer when it has a `custom_generate`, and then asks for it."""
    criteria = StoppingCriteriaList(given.get("stopping_criteria") or [])
    if not any(type(criterion) is StopStringCriteria for criterion in criteria):
        criteria.append(StopStringCriteria(given["tokenizer"], config.stop_strings))
    # It deprecates a setting beside a config, so the config's become keywords.
    own = vars(config) if given.get("generation_config") is not None else {}
    known = vars(model.generation_config)
    settings = {n: v for n, v in own.items() if v is not None and n in known and n[0] != "_"}
    ours = {"generation_config": None, "stop_strings": None, "stopping_criteria": criteria}
    return {**settings, **given, **ours}
