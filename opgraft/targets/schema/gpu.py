"""A GPU, for the Triton kernels."""

from __future__ import annotations

from typing import Annotated, ClassVar, Literal

import msgspec

from opgraft.targets.schema.common import (
    NO_GAINS,
    Amount,
    Axes,
    ByHostKernel,
    CallGains,
    ConvGains,
    Count,
    Descriptor,
    Limits,
    LinearGains,
    NormGains,
    QuantisedGains,
    RopeGains,
    Section,
    Units,
)

Stages = Annotated[int, msgspec.Meta(ge=1, le=6)]
Small = Annotated[int, msgspec.Meta(ge=1, le=16)]
Side = Annotated[int, msgspec.Meta(le=256)]


class GpuLimits(Limits, frozen=True):
    compute_units: Units
    lanes: Literal[16, 32, 64]
    """Threads in a warp, wave or subgroup."""
    threads_per_workgroup: Units
    shared_bytes: Annotated[int, msgspec.Meta(ge=16384, le=1 << 30)]
    """Shared memory that one workgroup may use."""
    matrix_units: bool
    """Whether it has them for both bf16 and fp16."""
    dependent_launch: bool
    architecture: (
        Annotated[str, msgspec.Meta(pattern=r"^(sm_\d{2,3}|gfx[0-9a-f]{3,4})\Z")] | None
    ) = None
    """What Triton compiles for, such as `sm_90` or `gfx950`."""
    workgroup_counts: Axes | None = None
    registers_per_thread: Annotated[int, msgspec.Meta(ge=32)] | None = None
    bf16_dot: bool | None = None
    """Whether it has a dot instruction for bf16 pairs outside the matrix units."""
    tf32: bool = True
    """Whether its matrix units take tf32, which an fp16 activation with another weight needs."""
    cache_bytes: Count | None = None
    """Of the last level. The tuner cycles through more weights than it holds."""

    def __post_init__(self) -> None:
        whole_warp = self.threads_per_workgroup >= self.lanes
        self._require(whole_warp, "threads_per_workgroup", f"at least `lanes`, {self.lanes}")


class WaveTile(Section, frozen=True):
    max_tokens: Small
    rows_per_wave: Small
    unroll: Small
    """How many full loads of a row each lane makes in one step."""

    def __post_init__(self) -> None:
        self._require_powers_of_two("max_tokens", "rows_per_wave", "unroll")


class WaveSplit(Section, frozen=True):
    """For few tokens: a wave's lanes share out a weight row, and the workgroups are persistent."""

    waves: Small
    tiles: Annotated[tuple[WaveTile, ...], msgspec.Meta(min_length=1)]
    least_out_features: Count
    stage_bytes: Count
    """Shared memory for the activation. What does not fit is read from global memory."""
    max_in_features: Count
    """The kernel can run longer rows, but they are left to the host."""

    def __post_init__(self) -> None:
        bounds = [tile.max_tokens for tile in self.tiles]
        if bounds != sorted(set(bounds)):
            raise ValueError(f"`tiles` are for up to {bounds} tokens, and those counts must rise")


class RouterPolicies(Section, frozen=True):
    """Three heights of a tile. The tallest that half fills the device is taken."""

    default_tokens: Side
    medium_tokens: Side
    small_tokens: Side
    channels: Side
    depth: Side
    """`block_k`. A descriptor's fields are named as its file has them."""
    subgroup_tokens: Side
    subgroup_channels: Side
    """With `subgroup_tokens`, the part of a tile that one subgroup computes."""
    stages: Stages
    channel_multiple: Count
    """Routers with any other number of outputs are left to the host."""

    def __post_init__(self) -> None:
        heights = ("default_tokens", "medium_tokens", "small_tokens")
        self._require_powers_of_two(*heights, "channels", "depth", least=16)
        self._require_powers_of_two("subgroup_tokens", "subgroup_channels")
        between = self.small_tokens <= self.medium_tokens <= self.default_tokens
        self._require(between, "medium_tokens", "from `small_tokens` to `default_tokens`")


class RouterPreferences(Section, frozen=True):
    vector_tokens: Count
    """Up to this many tokens, a GEMV in fp32 beats the matrix units."""
    saved_us_per_mb: Amount
    """Per MB of activations and weights."""
    policies: RouterPolicies | None = None
    """For a bf16 activation and an fp32 weight, they take the place of the two fields above."""


class NormBlocks(Section, frozen=True):
    """A workgroup for each row. Past `max_threads`, each thread takes more of it."""

    max_threads: Units
    max_width: Count


class NormPreferences(NormGains, frozen=True):
    blocks: NormBlocks | None = None


class GpuPreferences(Section, frozen=True):
    call_overhead_us: Amount
    """What a call of one of our ops costs beyond one of the host's. A CUDA graph hides it."""
    warps: Count
    narrow_warps: Count
    """In a workgroup that has little to read in each step."""
    workgroup_bytes: Count
    """The least reading that takes longer than starting a workgroup."""
    least_row_bytes: Count
    """The shortest weight row on which our kernels keep up with the host's."""
    unsplit_row_bytes: Count
    """The longest weight row that one workgroup reads sooner than several that share it."""
    warps_per_unit: Count
    """How many keep a compute unit's loads in flight."""
    values_per_thread: Count
    """fp32 values that a thread keeps in registers."""
    matrix_values_per_thread: Count
    """fp32 sums that a thread keeps for the matrix units: the accumulator budget."""
    normed_rows: Count
    """The fewest weight rows that repay a workgroup for normalising the activation itself."""
    weights_per_thread: Count
    """How many a thread loads from one row in one step."""
    vector_tokens: Count
    """Up to this many tokens, a GEMV beats the matrix units."""
    stage_bytes: Count
    """Both operands of one stage of a pipelined matrix multiply."""
    stages: Stages
    linear: LinearGains
    rms_norm: NormPreferences
    rope: RopeGains
    pointwise_conv: ConvGains
    router: RouterPreferences
    wave_split: WaveSplit | None = None
    """It takes the place of `linear`."""
    pipelines_norm: bool = True
    """Whether a matrix product that normalises its activation may have several stages."""
    decode_attention: CallGains = NO_GAINS
    quantised: QuantisedGains = QuantisedGains(4, 2, ByHostKernel(), 0)
    early_loads: bool = False
    """Whether to tile for dependent launch. Turning that limit off then changes no bit."""
    routed_experts: CallGains = NO_GAINS
    in_out_weights: bool = False
    """Whether our matrix product beats the host's on a 16-bit weight that is stored (in, out)."""
    register_bytes: Annotated[int, msgspec.Meta(ge=0)] = 0
    """Up to so many bytes of weights wait in registers for a few tokens. 0 turns that off."""


class GpuTarget(Descriptor, frozen=True, tag="triton"):
    kernels: ClassVar[Literal["triton"]] = "triton"
    limits: GpuLimits
    preferences: GpuPreferences
