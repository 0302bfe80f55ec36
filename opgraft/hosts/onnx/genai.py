"""A model's folder as onnxruntime-genai takes it, with a `genai_config.json`."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, NamedTuple

CONFIG = "genai_config.json"
LIBRARY_KEY = "custom_ops_library"


class Folder(NamedTuple):
    path: Path
    config: dict[str, Any]

    @classmethod
    def read(cls, path: Path) -> Folder:
        if not (file := path / CONFIG).is_file():
            raise ValueError(
                f"{path}: a folder must have a {CONFIG}. Otherwise name the .onnx file"
            )
        try:
            folder = cls(path, json.loads(file.read_bytes()))
            name, _ = Path(folder.decoder["filename"]), dict(folder.session_options)
        except (KeyError, TypeError):
            raise ValueError(f"{file}: it has no `model.decoder` with a `filename`") from None
        except ValueError as error:
            raise ValueError(f"{file}: not valid JSON: {error}") from None
        if name.is_absolute() or ".." in name.parts:
            raise ValueError(f"{file}: its decoder, {name}, lies outside the folder")
        return folder

    @property
    def decoder(self) -> dict[str, Any]:
        return self.config["model"]["decoder"]  # type: ignore[no-any-return]

    @property
    def session_options(self) -> dict[str, Any]:
        return self.decoder.setdefault("session_options", {})  # type: ignore[no-any-return]

    @property
    def model(self) -> Path:
        return self.path / str(self.decoder["filename"])


def model_in(path: Path) -> Path:
    """The file itself, or a folder's decoder."""
    return Folder.read(path).model if path.is_dir() else path
