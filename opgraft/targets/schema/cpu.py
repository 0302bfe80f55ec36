"""A CPU, for the C++ kernels."""

from __future__ import annotations

from typing import Annotated, ClassVar, Literal

import msgspec

from opgraft.targets.schema.common import (
    NO_GAINS,
    Amount,
    ByHostKernel,
    CallGains,
    ConvGains,
    Count,
    Descriptor,
    Limits,
    LinearGains,
    NodeGains,
    NormGains,
    QuantisedGains,
    RopeGains,
    Section,
    Units,
)


class CpuLimits(Limits, frozen=True):
    cores: Units
    lanes: Literal[4, 8, 16]
    """fp32 values in a vector register."""
    vector_registers: Annotated[int, msgspec.Meta(ge=8, le=256)]
    cache_line_bytes: Literal[32, 64, 128]
    l1_bytes: Annotated[int, msgspec.Meta(ge=4096, le=1 << 18)]
    bf16_dot: bool
    needs_l2_prefetch: bool = True
    """Whether a core's first-level cache has too few reads in flight to keep the memory busy."""
    int8_dot: bool = False
    """Whether one instruction adds up products of bytes, as AVX512-VNNI's does."""


class CpuPreferences(Section, frozen=True):
    call_overhead_us: Amount
    """What a call of one of our ops costs beyond a call of one of the host's."""
    task_bytes: Count
    """The least memory traffic that is worth waking a thread for."""
    stream_bytes: Count
    """How far to read in one direction before moving on."""
    prefetch_bytes: Count
    linear: LinearGains
    rms_norm: NormGains
    rope: RopeGains
    pointwise_conv: ConvGains
    onnx: NodeGains
    decode_attention: CallGains = NO_GAINS
    quantised: QuantisedGains = QuantisedGains(4, 500, ByHostKernel(), 0)
    routed_experts: CallGains = NO_GAINS


class CpuTarget(Descriptor, frozen=True, tag="cpu"):
    kernels: ClassVar[Literal["cpu"]] = "cpu"
    limits: CpuLimits
    preferences: CpuPreferences
