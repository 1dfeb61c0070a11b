"""A cluster: equal nodes of equal devices."""

import re
from functools import lru_cache
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator, model_validator

from cost_models.device import Device, Positive, preset
from cost_models.preset_files import preset_name

MAX_DEVICES = 1_048_576
GIB = 2**30

# The runtime's reserve shrinks with a small memory limit, which is a budget for tensors rather than a real card.
_MAX_RUNTIME_RESERVE_SHARE = 0.05
_OVERRIDES = ("memory_gib", "intra_node_gb_per_s", "inter_node_gb_per_s")
_SHORT_FORM = re.compile(r"(?P<device>[^:]+)(?::\s*(?:(?P<nodes>\d{1,12})\s*[xX*\u00d7]\s*)?(?P<devices>\d{1,12}))?")


def _refuse_bool(count: Any) -> Any:
    if isinstance(count, bool):
        raise ValueError("give a number, not true or false.")
    return count


Count = Annotated[int, Field(ge=1, le=MAX_DEVICES), BeforeValidator(_refuse_bool)]


class Cluster(BaseModel):
    """The devices to plan for, and how they are joined."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)

    device: str | Device
    """A preset's name, or a calibrated or user-defined device."""
    nodes: Count = 1
    devices_per_node: Count = 1
    memory_gib: Positive | None = None
    """Overrides the device's capacity."""
    intra_node_gb_per_s: Positive | None = None
    """Overrides the peak bandwidth inside a node: per device, one way."""
    inter_node_gb_per_s: Positive | None = None
    """Overrides the peak bandwidth between nodes: per device, one way."""

    @field_validator("device", mode="before")
    @classmethod
    def _choose_device_form(cls, value: Any) -> str | Device:
        # Choosing here gives one error for a bad device, rather than one for each member of the union.
        return preset_name(value) if isinstance(value, str) else Device.model_validate(value)

    @model_validator(mode="after")
    def _check_size(self) -> Self:
        if self.device_count > MAX_DEVICES:
            raise ValueError(
                f"{self.nodes:,} nodes of {self.devices_per_node:,} devices are more than the limit of "
                f"{MAX_DEVICES:,} devices."
            )
        return self

    @classmethod
    def parse(cls, text: str) -> Self:
        """Reads `h100-sxm:8x8` (nodes x devices per node), `cpu:2` (one node) or `h200` (one device)."""
        match = _SHORT_FORM.fullmatch(text.strip())
        if match is None:
            raise ValueError(f"Cannot read the cluster {text[:80]!r}. Write DEVICE:NODESxDEVICES, as in h100-sxm:8x8.")
        nodes, devices_per_node = int(match["nodes"] or 1), int(match["devices"] or 1)
        if not 1 <= nodes * devices_per_node <= MAX_DEVICES:
            raise ValueError(f"The cluster {text[:80]!r} must have between 1 and {MAX_DEVICES:,} devices.")
        return cls(device=preset_name(match["device"]), nodes=nodes, devices_per_node=devices_per_node)

    @property
    def device_count(self) -> int:
        return self.nodes * self.devices_per_node

    @property
    def spec(self) -> Device:
        """The device's constants, with the cluster's overrides applied."""
        return _spec(self)

    @property
    def name(self) -> str:
        return f"{self.spec.name}:{self.nodes}x{self.devices_per_node}"

    @property
    def memory_bytes(self) -> int:
        """One device's capacity."""
        return int(self.spec.memory_gib * GIB)

    @property
    def reserve_bytes(self) -> int:
        """What a plan must leave free on a device: context, communication buffers and fragmentation."""
        spec = self.spec
        runtime_gib = min(spec.runtime_reserve_gib, _MAX_RUNTIME_RESERVE_SHARE * spec.memory_gib)
        return int((runtime_gib + spec.fragmentation_share * spec.memory_gib) * GIB)

    @property
    def usable_bytes(self) -> int:
        """What a plan's tensors may take on one device."""
        return self.memory_bytes - self.reserve_bytes

    def resolved(self) -> "Cluster":
        """The same cluster with its device inline, so that it no longer depends on the preset files."""
        return Cluster(device=self.spec, nodes=self.nodes, devices_per_node=self.devices_per_node)


# Cached outside the model: `model_copy(update=...)` would carry a cached property over to the changed copy.
@lru_cache(maxsize=256)
def _spec(cluster: Cluster) -> Device:
    device = preset(cluster.device) if isinstance(cluster.device, str) else cluster.device
    overrides = {key: value for key in _OVERRIDES if (value := getattr(cluster, key)) is not None}
    return device.replace(**overrides) if overrides else device
