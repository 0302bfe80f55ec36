"""Makes `import opgraft` enough for `torch.export.load`, though it does not import torch."""

from __future__ import annotations

import importlib
import sys

from opgraft.hosts.fx.internals import module_of

_READER = module_of("export_serde")
"""It resolves a saved program's ops by name, and torch imports it on first use."""


class _Watcher:
    """An import finder that finds nothing."""

    def find_spec(self, name: str, *_: object) -> None:
        if name == _READER:
            _register_ops()


def _register_ops() -> None:
    importlib.import_module("opgraft.runtime.torch_ops")


def register_ops_when_needed() -> None:
    if _READER in sys.modules:
        _register_ops()
    else:
        sys.meta_path.insert(0, _Watcher())
