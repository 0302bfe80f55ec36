"""Where our kernels beat the host's. The default policy weighs these against a call's cost."""

from __future__ import annotations

from typing import Annotated

import msgspec

from opgraft.targets.schema.common import Amount, ByDType, Count, Section


class LinearGains(Section, frozen=True):
    """Where a skinny linear beats the host's matmul. Gains are per MB of weights, by their type."""

    max_tokens: ByDType[Annotated[int, msgspec.Meta(ge=0)]]
    saved_us_per_mb: ByDType[Amount]
    one_token_saved_us_per_mb: ByDType[Amount]
    """Hosts have a kernel of their own for one token, which is harder to beat."""


class NormGains(Section, frozen=True):
    saved_us_per_mb: Amount
    """Per MB of activations, where the host would also run the norm as a kernel of its own."""


class RopeGains(Section, frozen=True):
    """Over a complex product, which the host runs as several kernels. It fuses other spellings."""

    complex_saved_us: Amount
    complex_saved_us_per_mb: Amount


class ConvGains(Section, frozen=True):
    max_in_channels: Count
    """With more, arithmetic outweighs the saved pass over memory, and the host's is faster."""
    saved_us_per_mb: ByDType[Amount]
    """Per MB of results, for a channels-last input and with steps folded in."""


class AttentionGains(Section, frozen=True):
    """For each call. A descriptor without this table leaves attention to the host."""

    max_tokens: Annotated[int, msgspec.Meta(ge=0)]
    saved_us: ByDType[Amount]


NO_ATTENTION = AttentionGains(16, ByDType(0, 0, 0))


class NodeGains(Section, frozen=True):
    """Which ops beat onnxruntime's own nodes. They must do so at every token count."""

    linear: ByDType[bool]
    """By the type that the weights are stored in."""
    rms_norm: bool
    rope: bool
    pointwise_conv: bool
