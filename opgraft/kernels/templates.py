"""Fills the `$names` of a kernel's text."""

from string import Template


def filled(template: str, **fields: object) -> str:
    return Template(template).substitute(fields)
