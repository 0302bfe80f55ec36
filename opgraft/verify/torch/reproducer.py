"""Writes one site of a torch model as a script that needs no model."""

from __future__ import annotations

import io
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch.fx import GraphModule

from opgraft.ir.fused import custom_ops
from opgraft.pipeline.options import Options
from opgraft.verify.verdict import Reproducer

_SCRIPT = '''\
"""The nodes that one grafted call replaced, on the inputs that it received."""

from math import inf, nan
from pathlib import Path

import torch
from torch import device

{imports}


{code}

inputs = torch.load(Path(__file__).with_name("inputs.pt"))
print(opgraft.testing.assert_equivalent(forward, None, *inputs, **{options!r}))
'''


def reproducer(
    original: GraphModule, inputs: Sequence[Any], options: Options, folder: Path
) -> Reproducer:
    torch.save(list(inputs), tensors := io.BytesIO())
    files = {folder / "inputs.pt": tensors.getvalue()}
    chosen = {
        "target": str(options.target),
        "disable": options.disable,
        "approximate": options.approximate,
    }
    if options.tuning.entries:
        files[folder / "tuning.json"] = options.tuning.to_json().encode()
        chosen["tuning"] = str(folder.absolute() / "tuning.json")
    if options.max_compute_units:
        chosen["max_compute_units"] = options.max_compute_units
    script = folder / "reproduce.py"
    # The module of a user's planner most likely registers the pattern.
    modules = {"opgraft", *(kind.definition.planner.__module__ for kind in custom_ops())}
    imports = "\n".join(f"import {name}" for name in sorted(modules - {"__main__"}))
    code = original.code.strip() + "\n"
    files[script] = _SCRIPT.format(imports=imports, code=code, options=chosen).encode()
    return Reproducer(files, shlex.join(["python", str(script)]))
