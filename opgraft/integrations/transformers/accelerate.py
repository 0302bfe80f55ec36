"""Puts our `generate` on a model, and decides for each call whether it takes the compiled step."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationMixin, StoppingCriteriaList, StopStringCriteria
from transformers.generation import GenerationMode

from opgraft.hosts.fx.internals import HAS_TRITON, FakeTensorMode, triton_key
from opgraft.integrations.transformers import stock
from opgraft.integrations.transformers.decoder import Decoder, warn_of_stock
from opgraft.integrations.transformers.loop import decode
from opgraft.integrations.transformers.model_state import hook_in
from opgraft.integrations.transformers.replay import Workspace
from opgraft.integrations.transformers.rope import scaled_ropes
from opgraft.integrations.transformers.steps import Steps
from opgraft.pipeline.options import Options

_NAMES = [*inspect.signature(GenerationMixin.generate).parameters][1:]
_STOCK_ONLY = (
    "assistant_model",
    "custom_generate",
    "disable_compile",
    "is_assistant",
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
    for generator in _generators(model):
        if isinstance(vars(generator).get("generate"), Accelerated | None):
            vars(generator)["generate"] = Accelerated(generator, options)
        else:
            warn_of_stock(f"this {type(generator).__name__} has a `generate` of its own")


def accelerated_in(model: nn.Module) -> list[Accelerated]:
    ours = (vars(generator).get("generate") for generator in _generators(model))
    return [generate for generate in ours if isinstance(generate, Accelerated)]


def _generators(model: nn.Module) -> list[Any]:
    """A wrapper, such as PEFT's, calls the `generate` of a model inside it."""
    modules = model.modules() if isinstance(model, nn.Module) else ()
    if not (found := [module for module in modules if isinstance(module, GenerationMixin)]):
        raise TypeError(
            f"expected a transformers model that can generate, not a {type(model).__name__}. "
            'For any other module, use torch.compile(model, backend="opgraft")'
        )
    return found


class Accelerated:
    """Stands in a model's own attributes as `generate`, in front of its class's."""

    def __init__(self, model: Any, options: Options) -> None:
        self.model, self._steps = model, Steps(options)
        self._idle: list[Workspace] = []
        self._turn = threading.RLock()
        self.__doc__ = type(model).generate.__doc__

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return type(self.model).generate.__get__(self.model)  # type: ignore[no-any-return]

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model is accelerated too, and records its own steps."""
        return Accelerated, (self.model, self._steps.compiler.options)

    def release(self) -> None:
        self._idle = []

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        kind: Any = type(self.model)
        if kind.generate is GenerationMixin.generate:
            return self.generate(*args, **kwargs)
        # Whisper's, for one, prepares its own arguments and then calls `super().generate`.
        view: Any = object.__new__(_intercepting(kind))
        object.__setattr__(view, "__dict__", vars(self.model))
        return kind.generate(view, *args, **kwargs)

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        model: Any = self.model
        as_stock = functools.partial(GenerationMixin.generate, model)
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
        state = stock.StockDecoder(model, input_ids, model_kwargs)
        with self._workspace(model.device) as workspace:
            decoder_for = functools.partial(Decoder, state, self._steps, workspace)
            return decode(
                state, decoder_for, logits_processor, stopping_criteria, generation_config, streamer
            )

    @contextlib.contextmanager
    def _workspace(self, device: torch.device) -> Iterator[Workspace]:
        """Calls that overlap get one each. One that is interrupted does not hand its own on."""
        idle, workspace = self._idle, Workspace(device)
        with contextlib.suppress(IndexError):
            if (last := idle.pop()).device == device:
                workspace = last
        yield workspace
        if device.type == "cuda":  # The next call may be on another stream.
            torch.cuda.current_stream(device).synchronize()
        idle.append(workspace)


class _Intercepted(GenerationMixin):
    def generate(self, *args: Any, **kwargs: Any) -> Any:
        return vars(self)["generate"].generate(*args, **kwargs)


@functools.cache
def _intercepting(kind: Any) -> type:
    """In its order of bases, ours comes just before `GenerationMixin`."""
    return type(kind.__name__, (kind, _Intercepted), {"__module__": kind.__module__})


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
    for name in _STOCK_ONLY:
        if given.get(name) or getattr(config, name, None):
            return f"the call has {name}"
    if config.use_cache is False:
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
