"""`opgraft targets`."""

from __future__ import annotations

from typing import Annotated, Any

import typer

from opgraft.cli.console import exit_statuses

_TESTED = {
    "hardware": "ran on real hardware",
    "compiled": "only compiled",
    "emulated": "ran in emulation",
    "planned": "only planned",
}


def targets(
    name: Annotated[
        str | None, typer.Argument(help="Print this descriptor: host, a name or a TOML file.")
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
    return "\n".join([head, *lines, "", "* detected here: `host` starts from it"])
