"""The public functions. Each imports only the framework of the model that it is given."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, overload

from opgraft.aot.folder import Emitted
from opgraft.autotune.summary import TuningReport
from opgraft.common.extras import require
from opgraft.common.garbage import uncollected
from opgraft.common.messages import say_on_a_terminal
from opgraft.pipeline.options import Options, refuse_unless_for
from opgraft.pipeline.planning import Plan, plan_on
from opgraft.report import Report
from opgraft.report.benchmark import Benchmark
from opgraft.targets.adapter import named_or_adapter
from opgraft.targets.schema import Target

if TYPE_CHECKING:
    from torch import nn
    from torch.export import ExportedProgram

    from opgraft.verify.onnx.feeds import Given

_File = str | os.PathLike[str]
_Model = TypeVar("_Model", bound="nn.Module")


def accelerate(model: _Model, /, **options: Any) -> _Model:
    """Makes a transformers model's `generate` take a compiled decode step, and returns the model.

    `generate` keeps its arguments and results. Its first call compiles. A call that cannot take the
    step runs as before, and a warning says why, once. `options` are those of our torch.compile
    backend. `restore` undoes this.
    """
    require("transformers")
    with uncollected():
        from opgraft.integrations.transformers import accelerate

    accelerate.accelerate(model, Options.parse(options))
    return model


def restore(model: _Model, /) -> _Model:
    """Undoes `accelerate`, frees all that it held, and returns the model."""
    from opgraft.integrations.transformers import accelerate

    accelerate.restore(model)
    return model


def release(model: nn.Module, /) -> None:
    """Frees an accelerated model's KV cache and CUDA graphs. Its next call compiles nothing."""
    from opgraft.integrations.transformers import accelerate

    accelerate.release(model)


def benchmark(
    model: Callable[..., Any] | str | os.PathLike[str],
    /,
    *inputs: Any,
    kwargs: Mapping[str, Any] | None = None,
    new_tokens: int = 64,
    budget: float = 10,
    target: str | Path = "host",
    policy: str = "profitable",
    disable: Iterable[str] = (),
    approximate: bool = True,
    tuning: str | os.PathLike[str] | None = None,
    max_compute_units: int | None = None,
    mode: str | None = "reduce-overhead",
    dims: Mapping[str, int] | None = None,
    seed: int = 0,
    threads: int | None = None,
    progress: Callable[[str], object] = say_on_a_terminal,
) -> Benchmark:
    """Times a model with opgraft and without, in turns, after a check that the results agree.

    A module or a function is called as `model(*inputs, **kwargs)`: eagerly, under torch.compile
    with `mode`, and under our backend. A transformers model also generates `new_tokens` from those
    inputs, with and without `accelerate`, unless that is 0. It changes no model and no input.

    For the path of an ONNX file, onnxruntime runs it and its rewrite on `threads`. Inputs that are
    not given are made up from `dims` and `seed`.

    The timing takes about `budget` seconds, and at least 7 rounds. Results that differ raise
    `opgraft.testing.NotEquivalent`. `progress` gets the name of each step.
    """
    options = options_among(locals(), strict=True)
    for name, count, least in (("new_tokens", new_tokens, 0), ("threads", threads, 1)):
        if count is not None and (type(count) is not int or count < least):
            raise ValueError(f"{name} is {count!r}: use an integer from {least} on")
    if new_tokens == 1:
        raise ValueError("new_tokens is 1, which takes no decode step: use 0, or at least 2")
    if not budget >= 0:
        raise ValueError(f"budget is {budget!r}: use a number of seconds")
    if is_program(model):
        raise ValueError("for an exported program, give its module(), with inputs, in Python")
    if isinstance(model, str | os.PathLike):
        from opgraft.bench import onnx_files
        from opgraft.verify.onnx.feeds import given_inputs

        feeds = given_inputs(inputs, kwargs or {})
        how = options, threads, budget, progress
        return onnx_files.benchmark(Path(model), feeds, dims or {}, seed, *how)
    if not callable(model):
        kind = type(model).__name__
        raise TypeError(f"benchmark takes a module, a function or an ONNX file's path, not {kind}")
    refuse_unless_for("ONNX files", dims=dims, seed=seed, threads=threads)
    from opgraft.bench import torch_models

    call = model, inputs, dict(kwargs or {})
    return torch_models.benchmark(*call, options, new_tokens, budget, progress)


def explain(
    model: Callable[..., Any] | ExportedProgram | str | os.PathLike[str],
    /,
    *inputs: Any,
    kwargs: dict[str, Any] | None = None,
    target: str | Path = "host",
    policy: str = "profitable",
    disable: Iterable[str] = (),
    approximate: bool = True,
    tuning: str | os.PathLike[str] | None = None,
    max_compute_units: int | None = None,
    mode: str | None = "reduce-overhead",
    dynamic: bool = False,
    standard_ops: bool = False,
) -> Report:
    """What `torch.compile(model, backend="opgraft")` would graft for this call, and why.

    `model(*inputs, **kwargs)` runs once, on its own device and without gradients. `target` need
    not be that device. `mode` and `dynamic` are those that torch.compile would get.

    For an ONNX file's path or an exported program it is what `rewrite` would graft, with no inputs.
    """
    options = options_among(locals())
    if is_program(model):
        from opgraft.integrations.torch_export import programs

        refuse_unless_for("ONNX files", standard_ops=standard_ops)
        return programs.explain(model, options)
    if isinstance(model, str | os.PathLike):
        from opgraft.integrations.onnxruntime import rewrite

        return rewrite.explain(Path(model), options, standard_ops)
    if not callable(model):
        kind = type(model).__name__
        raise TypeError(f"explain takes a module, a function, a program or a path, not {kind}")
    refuse_unless_for("ONNX files", standard_ops=standard_ops)
    from opgraft.integrations.torch_compile import explain

    return explain.explain(model, inputs, kwargs or {}, options, dynamic)


@overload
def rewrite(source: _File, destination: _File, **options: Any) -> Report: ...
@overload
def rewrite(
    source: ExportedProgram, destination: _File | None = None, **options: Any
) -> ExportedProgram: ...
def rewrite(  # type: ignore[misc]
    source: _File | ExportedProgram,
    destination: _File | None = None,
    *,
    target: str | Path = "host",
    policy: str = "profitable",
    disable: Iterable[str] = (),
    approximate: bool = True,
    tuning: _File | None = None,
    standard_ops: bool = False,
    verify: bool = False,
    inputs: Given | Sequence[Given] = None,
    dims: Mapping[str, int] | None = None,
    seed: int = 0,
    progress: Callable[[str], object] = lambda step: None,
) -> Report | ExportedProgram:
    """Writes the ONNX or .pt2 file `source` to `destination` with fused ops, and says why.

    A folder of onnxruntime-genai's gives a folder, with our library in it.
    For a `torch.export` program it returns a new one, and adds the report to `opgraft.reports()`.

    With `standard_ops` an ONNX file gets RMSNormalization and RotaryEmbedding, and nothing of ours.
    With `verify` a difference raises `opgraft.testing.NotEquivalent`, and a check that could not
    have shown one its subclass `CannotJudge`. An ONNX file is checked as `opgraft.testing.verify`
    does, with `inputs`, `dims` and `seed`; a program on its own example.
    A bad file or option raises `ValueError` or `OSError`, and leaves both files as they were.
    """
    options = options_among(locals())
    is_file = isinstance(source, str | os.PathLike)
    if not is_file and not is_program(source):
        kind = type(source).__name__
        raise TypeError(f"rewrite takes a file's path or a torch.export program, not {kind}")
    if is_file and destination is None:
        raise ValueError("a file needs a destination")

    if not is_program(source):
        from opgraft.integrations.onnxruntime import rewrite as onnx_files

        paths = Path(source), Path(destination)  # type: ignore[arg-type]
        return onnx_files.rewrite(*paths, options, standard_ops, inputs, dims or {}, seed, progress)

    from opgraft.integrations.torch_export import programs

    refuse_unless_for("ONNX files", standard_ops=standard_ops, inputs=inputs, dims=dims, seed=seed)
    progress("rewriting the program")
    if destination is None:
        return programs.rewrite(source, options)[0]
    program, report = programs.rewrite_to(source, Path(destination), options)
    return report if is_file else program


def tune(
    model: Callable[..., Any] | str | os.PathLike[str],
    /,
    *inputs: Any,
    output: str | os.PathLike[str],
    budget: float = 120,
    kwargs: dict[str, Any] | None = None,
    target: str | Path = "host",
    policy: str = "profitable",
    disable: Iterable[str] = (),
    approximate: bool = True,
    max_compute_units: int | None = None,
    mode: str | None = "reduce-overhead",
    dynamic: bool = False,
    dims: Mapping[str, int] | None = None,
) -> TuningReport:
    """Times the kernels and the original of each site on this device, for about `budget` seconds.

    The results are added to the tuning file `output`, which the option `tuning` then takes.
    `model(*inputs, **kwargs)` runs once, to give the sizes. The other arguments are those that
    torch.compile will get, since they decide which ops are merged.

    For the path of an ONNX file, the sizes come from `inputs` or `dims`.
    """
    options = options_among(locals())
    if isinstance(model, str | os.PathLike):
        from opgraft.autotune import onnx_sites
        from opgraft.verify.onnx.feeds import given_inputs

        feeds = given_inputs(inputs, kwargs or {})
        return onnx_sites.tune(Path(model), feeds, dims or {}, options, output, budget)
    if not callable(model):
        kind = type(model).__name__
        raise TypeError(f"tune takes a module, a function or an ONNX file's path, not {kind}")
    refuse_unless_for("ONNX files", dims=dims)
    from opgraft.autotune import torch_sites

    return torch_sites.tune(model, inputs, kwargs or {}, options, dynamic, output, budget)


def emit(
    model: Callable[..., Any] | str | os.PathLike[str],
    /,
    *inputs: Any,
    output: str | os.PathLike[str],
    kwargs: dict[str, Any] | None = None,
    target: str | Path = "host",
    dialect: str | None = None,
    policy: str = "profitable",
    disable: Iterable[str] = (),
    approximate: bool = True,
    tuning: str | os.PathLike[str] | None = None,
    max_compute_units: int | None = None,
    dims: Mapping[str, int] | None = None,
    dynamic_shapes: Any = None,
) -> Emitted:
    """Writes `target`'s kernels for a model into the folder `output`, with a `launch.json`.

    They are WGSL, PTX, AMD code objects, C++ or tiled MLIR, for the sizes of this call. `model` is
    a module, a function, or the path of an ONNX file, whose dynamic axes are sized by `dims`.

    With a `dialect`, `torch` or `linalg`, it writes the whole model as `model.mlir` instead. Each
    fused op is a function there. `dynamic_shapes` is then passed to `torch.export`.
    """
    options = options_among(locals())
    if dynamic_shapes is not None and (not dialect or not callable(model)):
        raise ValueError("dynamic_shapes is for a module or a function, with a dialect")
    if isinstance(model, str | os.PathLike):
        from opgraft.aot import onnx_files

        if inputs or kwargs:
            raise ValueError("an ONNX file takes no inputs here: give its sizes in dims")
        return onnx_files.emit(Path(model), dims or {}, options, dialect, Path(output))
    if not callable(model):
        kind = type(model).__name__
        raise TypeError(f"emit takes a module, a function or an ONNX file's path, not {kind}")
    refuse_unless_for("ONNX files", dims=dims)
    from opgraft.aot import torch_models

    call = model, inputs, kwargs or {}
    return torch_models.emit(*call, options, dialect, dynamic_shapes, Path(output))


def plan(
    op: str,
    /,
    *,
    target: str | Path = "host",
    policy: str = "profitable",
    tuning: str | os.PathLike[str] | None = None,
    max_compute_units: int | None = None,
    approximate: bool = True,
    cuda_graphs: bool = True,
    **problem: Any,
) -> Plan:
    """The schedule that `target` has for one op, its rule, what it uses, and its roofline.

    `op` is a pattern, and `problem` its sizes, such as `tokens`, `in_features` and `out_features`.
    The manual's page on targets lists them.

    The default target is the current GPU, or else the CPU. Without `cuda_graphs`, a GPU kernel must
    also repay the cost of its call.
    """
    given = {"policy": policy, "tuning": tuning, "max_compute_units": max_compute_units}
    options = Options.parse({**given, "approximate": approximate})
    return plan_on(named_or_detected(target), op, problem, options, cuda_graphs)


def options_among(arguments: Mapping[str, Any], **fixed: Any) -> Options:
    """From those of a public function's arguments that have an option's name."""
    names = Options().given.keys() & arguments.keys()
    return Options.parse({name: arguments[name] for name in names} | fixed)


def named_or_detected(name: str | Path) -> Target:
    return detected_targets()[0] if str(name).lower() == "host" else named_or_adapter(name)


def detected_targets() -> list[Target]:
    """The current GPU's, if there is one, and the CPU's."""
    from opgraft.targets import detect

    return [detect.resolve_target("host", [device]) for device in detect.present_devices()]


def is_program(model: object) -> bool:
    """Whether it is a `torch.export` program, or the path of a saved one."""
    if isinstance(model, str | os.PathLike):
        return Path(model).suffix.lower() == ".pt2"
    export = sys.modules.get("torch.export")
    return export is not None and isinstance(model, export.ExportedProgram)
