"""The fields of a hardware descriptor. Limits are facts about a chip; preferences are tuning."""

from __future__ import annotations

from typing import Annotated, ClassVar, Generic, Literal, TypeVar, cast

import msgspec

Count = Annotated[int, msgspec.Meta(ge=1)]
Amount = Annotated[float, msgspec.Meta(ge=0, le=1e12)]
T = TypeVar("T")


class _Section(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    pass


class ByDType(_Section, Generic[T], frozen=True):
    bf16: T
    fp16: T
    fp32: T

    def __getitem__(self, dtype: str) -> T:
        return cast(T, getattr(self, dtype))


class LinearGains(_Section, frozen=True):
    """Where a skinny linear beats the host's matmul. Gains are per MB of weights, by their type."""

    max_tokens: ByDType[Annotated[int, msgspec.Meta(ge=0)]]
    saved_us_per_mb: ByDType[Amount]
    one_token_saved_us_per_mb: ByDType[Amount]
    """Hosts have a kernel of their own for one token, which is harder to beat."""


class NormGains(_Section, frozen=True):
    saved_us_per_mb: Amount
    """Per MB of activations, where the host would also run the norm as a kernel of its own."""


class RopeGains(_Section, frozen=True):
    """Over a complex product, which the host runs as several kernels. It fuses other spellings."""

    complex_saved_us: Amount
    complex_saved_us_per_mb: Amount


class ConvGains(_Section, frozen=True):
    max_in_channels: Count
    """With more, arithmetic outweighs the saved pass over memory, and the host's is faster."""
    saved_us_per_mb: ByDType[Amount]
    """Per MB of results, for a channels-last input and with steps folded in."""


class NodeGains(_Section, frozen=True):
    """Which ops beat onnxruntime's own nodes. They must do so at every token count."""

    linear: ByDType[bool]
    """By the type that the weights are stored in."""
    rms_norm: bool
    rope: bool
    pointwise_conv: bool


class RouterGains(_Section, frozen=True):
    vector_tokens: Count
    """Up to this many tokens, multiplying and summing in fp32 beats the matrix units."""
    saved_us_per_mb: Amount
    """Per MB of activations and weights."""


class CpuLimits(_Section, frozen=True):
    cores: Count
    lanes: Literal[4, 8, 16]
    """fp32 values in a vector register."""
    vector_registers: Annotated[int, msgspec.Meta(ge=8)]
    cache_line_bytes: Literal[32, 64, 128]
    l1_bytes: Annotated[int, msgspec.Meta(ge=4096, le=1 << 18)]
    bf16_dot: bool


class CpuPreferences(_Section, frozen=True):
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


class GpuLimits(_Section, frozen=True):
    compute_units: Count
    lanes: Literal[32, 64]
    """Threads in a warp."""
    threads_per_workgroup: Annotated[int, msgspec.Meta(ge=64)]
    shared_bytes: Annotated[int, msgspec.Meta(ge=16384)]
    """Shared memory that one workgroup may use."""
    matrix_units: bool
    """Whether it has them for both bf16 and fp16."""
    dependent_launch: bool


class GpuPreferences(_Section, frozen=True):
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
    """The longest weight row that one workgroup reads sooner than the host shares it out."""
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
    """Up to this many tokens, multiplying and summing beats the matrix units."""
    stage_bytes: Count
    """Both operands of one stage of a pipelined matrix multiply."""
    stages: Annotated[int, msgspec.Meta(ge=1, le=6)]
    linear: LinearGains
    rms_norm: NormGains
    rope: RopeGains
    pointwise_conv: ConvGains
    router: RouterGains


class _Target(_Section, frozen=True, kw_only=True, tag_field="kernels"):
    format: Literal[1]
    name: str
    detect: tuple[str, ...] = ()
    """A device gets this descriptor if it reports all of these: CPU flags, or words of its name."""


class CpuTarget(_Target, frozen=True, tag="cpu"):
    kernels: ClassVar[Literal["cpu"]] = "cpu"
    limits: CpuLimits
    preferences: CpuPreferences


class GpuTarget(_Target, frozen=True, tag="triton"):
    kernels: ClassVar[Literal["triton"]] = "triton"
    limits: GpuLimits
    preferences: GpuPreferences


Target = CpuTarget | GpuTarget
