"""Plans one op for a named target, or for the device that is here. Only the latter needs torch."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from opgraft.lowering.descriptor import Target
from opgraft.options import Options
from opgraft.planning import Plan, plan_on
from opgraft.runtime.adapter import named_or_adapter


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

    | `op`             | `problem`                                        |
    | `linear`         | tokens, in_features, out_features, dtype         |
    | `router`         | tokens, in_features, out_features                |
    | `pointwise_conv` | in_channels, out_channels, height, width, dtype  |
    | `gated_mlp`      | tokens, hidden, intermediate, dtype              |
    | `rms_norm`       | tokens, hidden, dtype                            |
    | `rope`           | tokens, heads, head_size, dtype                  |

    `host` is the current GPU, or else the CPU. Without `cuda_graphs`, a GPU kernel must also repay
    the cost of its call. docs/targets.md has the optional parts of a problem.
    """
    given = {"policy": policy, "tuning": tuning, "max_compute_units": max_compute_units}
    options = Options.parse({**given, "approximate": approximate})
    return plan_on(named_or_detected(target), op, problem, options, cuda_graphs)


def named_or_detected(name: str | Path) -> Target:
    return detected_targets()[0] if str(name).lower() == "host" else named_or_adapter(name)


def detected_targets() -> list[Target]:
    """The current GPU's, if there is one, and the CPU's."""
    from opgraft.runtime import detect

    return [detect.resolve_target("host", [device]) for device in detect.present_devices()]
