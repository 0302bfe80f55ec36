"""Sets up a contest of `generate`, between copies of a model that share its weights."""

from __future__ import annotations

import copy
import inspect
import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessorList

from opgraft.bench.contests import OURS, Contender, Contest, Progress
from opgraft.bench.torch_profiles import spans_of
from opgraft.common.messages import counted, overhearing, warn_once
from opgraft.integrations.torch_compile import backend
from opgraft.integrations.transformers.accelerate import accelerate, release, restore
from opgraft.integrations.transformers.model_state import ACCELERATOR
from opgraft.integrations.transformers.steps import HIDDEN, allowed_error
from opgraft.pipeline.options import Options
from opgraft.report import Report, merged
from opgraft.targets.detect import resolve_target
from opgraft.verify.verdict import NotEquivalent

_FOR_ONE_CALL = ("labels", "position_ids", "cache_position", "logits_to_keep")
_SWAPPED_SHARE = 0.25
"""Of a mixture's tokens, for which rounding may have chosen another expert."""


def contest(
    model: Any,
    inputs: Sequence[Any],
    kwargs: dict[str, Any],
    options: Options,
    new_tokens: int,
    progress: Progress,
) -> tuple[Contest, Any] | None:
    """Also gives the copy without opgraft. None if that cannot generate from these inputs."""
    arguments = _arguments(model, inputs, kwargs, new_tokens)
    try:
        ours, stock = _copy_of(model), _copy_of(model)
        restore(stock)
        _copy_of(stock).generate(**arguments | {"min_new_tokens": 1, "max_new_tokens": 1})
    except Exception as error:
        warn_once(f"generate is not timed, since without opgraft it raises {error!r:.200}")
        return None

    progress("compiling the decode step")
    known, gpus = len(backend.reports()), [model.device] * (model.device.type == "cuda")
    with overhearing() as warnings, torch.random.fork_rng(gpus):  # Dropout then draws alike.
        accelerate(ours, options)
        ours.generate(**arguments, streamer=(made := _Tokens()))
    target = resolve_target(options.target, [model.device]).name
    report = merged(backend.reports()[known:][-1:], target, options.policy, warnings)
    progress("comparing the tokens")
    check = _compared(stock, arguments, made.tokens, report)

    weights = sum(call.work.weights for graph in report.graphs for call in graph.calls)

    def contender(name: str, own: Any, **more: Any) -> Contender:
        run: Callable[[], object] = partial(own.generate, **arguments, **more)

        def ungraphed() -> None:
            release(own)  # Before it records a graph, it takes one step kernel by kernel.
            run()

        profile = partial(spans_of, run, ungraphed, model.device, name == OURS)
        return Contender(name, run, weights * len(made.tokens), profile)

    peers = [contender("torch eager", stock)]
    if model.device.type == "cuda":  # There transformers compiles a step on a static cache.
        progress("compiling the decode step with torch alone")
        static = contender("torch, static cache", _copy_of(stock), cache_implementation="static")
        try:
            static.run()
            peers.append(static)
        except Exception as error:
            warn_once(f"generate on a static cache is not timed, since it raises {error!r:.200}")
    rows = len(made.tokens[0])
    work = f"Greedy generate of {counted(len(made.tokens), 'token')}" + f" in {rows} rows" * (
        rows > 1
    )
    tokens = rows * len(made.tokens)
    return Contest(work, contender(OURS, ours), peers, report, check, tokens), stock


def adoption_for(model: Any) -> str:
    if any(ACCELERATOR in vars(module) for module in model.modules()):
        return "Keep opgraft.accelerate(model)."
    return "Call opgraft.accelerate(model) once, and generate as before."


def with_decoder_ids(model: Any, inputs: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """An encoder-decoder generates from its encoder's input alone, but cannot be called on that."""
    named = _by_name(model, inputs, kwargs)
    has_own = named.keys() & {"decoder_input_ids", "decoder_inputs_embeds", "labels"}
    if has_own or not model.config.is_encoder_decoder:
        return kwargs
    rows = len(next(filter(torch.is_tensor, named.values())))
    start = model.generation_config.decoder_start_token_id or 0
    return kwargs | {"decoder_input_ids": torch.full((rows, 1), start, device=model.device)}


def _by_name(model: Any, inputs: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    names = [model.main_input_name, *[*inspect.signature(model.forward).parameters][1:]]
    return dict(zip(names, inputs, strict=False)) | kwargs


def _arguments(
    model: Any, inputs: Sequence[Any], kwargs: dict[str, Any], count: int
) -> dict[str, Any]:
    """The call's tensors are the prompt. Each call then makes the same tokens, and as many."""
    named = _by_name(model, inputs, kwargs)
    prompt = {n: t for n, t in named.items() if torch.is_tensor(t) and n not in _FOR_ONE_CALL}
    if (ids := prompt.get("input_ids")) is not None:
        prompt.setdefault("attention_mask", torch.ones_like(ids))
        positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
        if positions and ids.shape[-1] < positions and not model.config.is_encoder_decoder:
            count = min(count, positions - ids.shape[-1])
    lengths = {"min_new_tokens": count, "max_new_tokens": count}
    padding = {"pad_token_id": model.generation_config.pad_token_id or 0}
    return (
        prompt | lengths | padding | {"do_sample": False, "num_beams": 1, "num_return_sequences": 1}
    )


def _copy_of(model: Any) -> Any:
    tensors = itertools.chain(model.parameters(), model.buffers())
    return copy.deepcopy(model, {id(tensor): tensor for tensor in tensors})


class _Tokens:
    """A streamer, which gets the prompt as a matrix and then each step's tokens."""

    def __init__(self) -> None:
        self.tokens: list[Tensor] = []

    def put(self, tokens: Tensor) -> None:
        self.tokens += [tokens.clone()] * (tokens.ndim == 1)

    def end(self) -> None:
        pass


def _compared(stock: Any, arguments: dict[str, Any], tokens: list[Tensor], report: Report) -> str:
    """Stock is led along our text, since two right texts part ways at the first near tie."""
    are_near: list[Tensor] = []

    def follow(ids: Tensor, scores: Tensor) -> Tensor:
        ours = tokens[min(len(are_near), len(tokens) - 1)].to(scores.device)[:, None]
        best, allowed = scores.amax(-1), scores.masked_fill(scores < -HIDDEN, torch.nan)
        deviation = (allowed - allowed.nanmean(-1, keepdim=True)).square().nanmean(-1).sqrt()
        rounding = 2 * torch.finfo(stock.dtype).eps * best.abs()
        gap = best - scores.gather(-1, ours)[:, 0]
        are_near.append(gap <= allowed_error(stock) * deviation + rounding)
        return torch.full_like(scores, -torch.inf).scatter(-1, ours, 0)

    stock.generate(**arguments, logits_processor=LogitsProcessorList([follow]))
    far = ~torch.stack(are_near)
    count = f"{int(far.sum())} of {counted(far.numel(), 'token')}"
    if far.float().mean() > _SWAPPED_SHARE * bool(report.found["routed_experts"]):
        raise NotEquivalent(f"nothing was timed: {count} of generate are far from torch's best")
    return (
        f"{count} differ, as near ties of experts make them." if far.any() else "The tokens agree."
    )
