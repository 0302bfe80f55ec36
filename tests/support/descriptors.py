"""Writes a user's descriptor that changes some fields of a built-in one."""

import json


def extending(folder, name, changes, file_name="card.toml"):
    """`changes` maps dotted keys to values."""
    lines = [f"{key} = {json.dumps(value)}" for key, value in changes.items()]
    (folder / file_name).write_text("\n".join(["format = 1", f'extends = "{name}"', *lines]))
    return folder / file_name
