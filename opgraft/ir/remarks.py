"""What the passes have to say about a site."""

from __future__ import annotations

import msgspec


class Remark(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """On a fused op: why it is or is not scheduled. On a core op: why it just failed to match."""

    pattern: str
    reason: str = ""
    at: str | None = None
    """The id of the host node whose module path and source line locate the site."""
