"""What the passes have to say about a site."""

from __future__ import annotations

import msgspec


class Remark(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """A fused op has one for each site that it covers, a core op for each that it nearly was."""

    pattern: str
    reason: str = ""
    """Why the site is or is not scheduled, or which condition of the pattern failed."""
    at: str | None = None
    """The id of the host node whose module path and source line locate the site."""
    problem: str | None = None
    """The site's operands, in the user's terms. A near miss has none."""
