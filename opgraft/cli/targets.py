"""The commands that take only a target: `targets` and `plan`."""

from __future__ import annotations

from typing import Annotated, Any

import typer

from opgraft.cli.common import Json, Policy, Target, Tuning, exit_statuses

_TESTED = {
    "hardware": "ran on real hardware",
    "compiled": "only compiled",
    "emulated": "ran in emulation",
    "planned": "only planned",
}


def targets(
    name: Annotated[
        str | None, typer.Argument(help="Print one: `host` for this machine, a name or a file.")
    ] = None,
    json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """List the built-in targets, or print one with every field, to start your own from.

    \b
    Example:
      opgraft targets
      opgraft targets h100 > my-card.toml
    """
    with exit_statuses("targets"):
        from opgraft.api import named_or_detected
        from opgraft.common.messages import as_json
        from opgraft.targets.catalog import as_toml

        shown: Any = _rows() if name is None else named_or_detected(name)
    if json:
        typer.echo(as_json(shown))
    else:
        typer.echo(_table(shown) if name is None else as_toml(shown).rstrip())


def _rows() -> list[dict[str, Any]]:
    from opgraft.api import detected_targets
    from opgraft.targets.catalog import built_in_names, load_target

    # A card with no descriptor of its own goes by the name that it reports.
    detected = {target.description for target in detected_targets()}
    return [
        {
            "name": target.name,
            "description": target.description,
            "kernels": target.kernels,
            "detected": target.description in detected,
            "tested": target.tested.how,
            "note": target.tested.note,
        }
        for target in map(load_target, built_in_names())
        if target.tested
    ]


def _table(rows: list[dict[str, Any]]) -> str:
    names, devices = (max(len(row[key]) for row in rows) for key in ("name", "description"))
    lines = [
        f"{'*' if row['detected'] else ' '} {row['name']:{names}}  {row['description']:{devices}}  "
        f"{_TESTED[row['tested']]} ({row['note']})"
        for row in rows
    ]
    head = f"  {'target':{names}}  {'device':{devices}}  its kernels"
    return "\n".join(
        [head, *lines, "", "* detected on this machine: the default target starts from it"]
    )


def _size(ops: str) -> Any:
    return typer.Option(help=f"For {ops}.")


def plan(
    op: Annotated[
        str,
        typer.Argument(
            help="linear, router, pointwise_conv, gated_mlp, rms_norm, layer_norm, rope, "
            "decode_attention or routed_experts."
        ),
    ],
    target: Target = "host",
    tokens: Annotated[int | None, _size("all but pointwise_conv")] = None,
    in_features: Annotated[int | None, _size("linear and router")] = None,
    out_features: Annotated[int | None, _size("linear and router")] = None,
    hidden: Annotated[int | None, _size("gated_mlp, routed_experts and the norms")] = None,
    intermediate: Annotated[int | None, _size("gated_mlp and routed_experts")] = None,
    in_channels: Annotated[int | None, _size("pointwise_conv")] = None,
    out_channels: Annotated[int | None, _size("pointwise_conv")] = None,
    height: Annotated[int | None, _size("pointwise_conv")] = None,
    width: Annotated[int | None, _size("pointwise_conv")] = None,
    batch: Annotated[int | None, _size("pointwise_conv and decode_attention")] = None,
    heads: Annotated[int | None, _size("rope and decode_attention")] = None,
    head_size: Annotated[int | None, _size("rope and decode_attention")] = None,
    dtype: Annotated[
        str | None, typer.Option(help="bf16, fp16 or fp32. Default: bf16; pointwise_conv, fp16.")
    ] = None,
    weight_dtype: Annotated[str | None, _size("router (default: fp32) and the norms")] = None,
    bias: Annotated[bool, typer.Option("--bias", help="For linear and pointwise_conv.")] = False,
    activation: Annotated[str | None, _size("linear, pointwise_conv and gated_mlp")] = None,
    policy: Policy = "profitable",
    tuning: Tuning = None,
    max_compute_units: Annotated[
        int | None, typer.Option(help="The most that a persistent grid may hold.")
    ] = None,
    approximate: Annotated[
        bool, typer.Option(help="Whether a router may split its weight.")
    ] = True,
    cuda_graphs: Annotated[bool, typer.Option(help="Without, a GPU's call has a cost.")] = True,
    json: Json = False,
    kv_heads: Annotated[int | None, _size("decode_attention")] = None,
    cache_length: Annotated[int | None, _size("decode_attention")] = None,
    weight_format: Annotated[
        str | None, _size("linear, gated_mlp and routed_experts: int8, fp8, int4 or nf4")
    ] = None,
    group_size: Annotated[
        int | None, _size("a weight_format: the inputs that share a scale")
    ] = None,
    experts: Annotated[int | None, _size("routed_experts")] = None,
    top_k: Annotated[int | None, _size("routed_experts")] = None,
) -> None:
    """Show a target's schedule for one op: its rule, what it uses, and its roofline.

    \b
    Example:
      opgraft plan linear --target mi355x --tokens 1 --in-features 2048 --out-features 6144
    """
    given: dict[str, Any] = {**locals(), "op": None, "json": None, "bias": bias or None}
    with exit_statuses("plan"):
        from opgraft import api

        result = api.plan(op, **{name: v for name, v in given.items() if v is not None})
    typer.echo(result.to_json() if json else result)
