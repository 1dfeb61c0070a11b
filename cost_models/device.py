"""One accelerator or CPU rank: its data-sheet figures, and the few constants that say how much of them is reached."""

from functools import lru_cache
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

from cost_models.preset_files import preset_fields

# The bounds keep every product and quotient of these finite.
Positive = Annotated[float, Field(ge=1e-9, le=1e9)]
NonNegative = Annotated[float, Field(ge=0, le=1e9)]
Efficiency = Annotated[float, Field(ge=1e-3, le=1)]


class Device(BaseModel):
    """A device's constants. Give a preset as `base` to state only those that differ from it."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)

    base: str | None = Field(default=None, exclude=True)
    """A preset that supplies every field not given."""
    name: str = Field(default="custom", pattern=r"^[^\x00-\x1f\x7f-\x9f]+$", max_length=100)
    note: str = Field(default="", pattern=r"^[^\x00-\x1f\x7f-\x9f]*$", max_length=1000)
    """Where the constants come from. Calibration says here what it measured and what it kept."""

    memory_gib: Positive
    """Capacity, as the driver reports it."""
    runtime_reserve_gib: NonNegative = 1.5
    """Memory that the driver's context, library workspaces and communication buffers take."""
    fragmentation_share: Annotated[float, Field(ge=0, le=0.5)] = 0.03
    """Share of the capacity that the allocator holds but cannot use."""
    memory_gb_per_s: Positive
    """Peak memory bandwidth, reads and writes together."""
    memory_efficiency: Efficiency = 0.85
    """Share of the peak bandwidth that a long elementwise kernel reaches."""

    bfloat16_tflops: Positive
    """Dense peak."""
    float16_tflops: Positive | None = None
    """Dense peak; by default that of bfloat16."""
    float32_tflops: Positive
    """Peak without TF32, which PyTorch's matmuls do not use unless asked to."""
    float64_tflops: Positive | None = None
    """Peak; by default half that of float32."""
    matmul_efficiency: Efficiency = 0.75
    """Share of the peak that one large matmul reaches."""
    sustained_share: Efficiency = 0.92
    """Share of an isolated kernel's arithmetic rate that is left under the power limit of continuous training."""
    matmul_ramp_depth: NonNegative = 100.0
    """Starting and storing an output tile takes as long as this many more steps along the contracted dim."""

    attention_efficiency: Efficiency = 0.55
    """Share of the peak that a long fused attention reaches, forward."""
    attention_backward_ratio: Positive = 2.8
    """Time of fused attention's backward over its forward. The ratio of their arithmetic is 2.5."""
    attention_ramp_keys: NonNegative = 100.0
    """Starting and storing a tile of queries takes as long as this many more keys."""
    attention_diagonal_keys: NonNegative = 64.0
    """Masked keys that are computed all the same: half the kernel's block of keys."""
    attention_tail_tiles: NonNegative = 150.0
    """Tiles of queries whose time is lost while the last ones finish on a part of the device."""

    kernel_latency_us: NonNegative = 3.0
    """Time on the device that every kernel takes on top of its work."""
    launch_us: Positive = 6.0
    """Time that the host takes to issue a kernel. It hides behind longer kernels, so it is a floor."""
    is_host: bool = False
    """The device is the processor that issues its kernels, so no launch hides."""

    topology: Literal["switch", "pairwise", "bus"] = "switch"
    """How a node's devices are joined: through a switch, by a link for each pair, or by a PCIe tree."""
    pairwise_links: Annotated[int, Field(ge=1, le=1024)] = 7
    """With pairwise links, how many of them make up `intra_node_gb_per_s`."""
    intra_node_gb_per_s: Positive
    """Peak bandwidth to the other devices of the node: per device, one way."""
    intra_node_efficiency: Efficiency = 0.73
    """Share of that peak that a long collective reaches."""
    inter_node_gb_per_s: Positive
    """Peak bandwidth to other nodes: per device, one way."""
    inter_node_efficiency: Efficiency = 0.85
    """Share of that peak that a long collective reaches."""
    collective_latency_us: NonNegative = 10.0
    """Time to start any collective."""
    intra_node_hop_us: NonNegative = 1.0
    """Latency of each step between devices of one node."""
    inter_node_hop_us: NonNegative = 15.0
    """Latency of each step between nodes."""
    own_shard_cost: NonNegative = 0.4
    """Time to copy a device's own shard into the result, over the time to receive one."""
    switch_reduction_gain: Annotated[float, Field(ge=1, le=2)] = 1.0
    """Speed-up of all-reduces among more than four devices of a node, where the switch does the sums."""
    host_reduction_cost: NonNegative = 0.0
    """Further time of an all-reduce or reduce-scatter, as a share, where sums do not hide behind transfers."""
    overlap_cost: Annotated[float, Field(ge=0, le=1)] = 0.15
    """Share of an overlapped collective's time that it takes from the compute beside it."""

    @model_validator(mode="before")
    @classmethod
    def _fill_from_base(cls, data: Any) -> Any:
        if isinstance(data, dict) and isinstance(data.get("base"), str):
            return {**preset_fields(data["base"]), **data, "base": None}
        return data

    def peak_flops(self, dtype: str) -> float:
        """The data sheet's rate. 8-bit floats count as bfloat16; integers and booleans as float32."""
        if dtype == "bfloat16" or dtype.startswith("float8"):
            return self.bfloat16_tflops * 1e12
        if dtype == "float16":
            return (self.float16_tflops or self.bfloat16_tflops) * 1e12
        if dtype in ("float64", "complex128"):
            return (self.float64_tflops or self.float32_tflops / 2) * 1e12
        return self.float32_tflops * 1e12

    def replace(self, **fields: object) -> "Device":
        """A validated copy with some fields changed."""
        return Device.model_validate({**self.model_dump(), **fields})


@lru_cache(maxsize=64)
def preset(spelling: str) -> Device:
    return Device.model_validate(preset_fields(spelling))
