"""How other training software runs the same plan. It changes the estimate, and never what our runtime does."""

from typing import Annotated, Literal

from pydantic import Field

from planner.schema import Schema


class Stack(Schema):
    """The defaults describe Shardwright's own runtime."""

    fusion: Literal["none", "standard", "full"] = Field(
        "standard",
        description="With `none`, RMS norms and rotary embeddings are chains of float32 ops. With `full`, biases, "
        "dropout and SiLU gates run inside their neighbours' kernels, and a rotary embedding is one pass.",
    )
    loss: Literal["blockwise", "fused", "float32"] = Field(
        "blockwise",
        description="Cross-entropy works on blocks of rows, overwrites the logits in one kernel, or makes float32 "
        "copies of them.",
    )
    attention_speed: Annotated[float, Field(ge=0.01, le=10)] = Field(
        1.0, description="The attention kernel's rate over that of the kernel that the device's constants describe."
    )
    fused_optimizer: bool = Field(True, description="The update is one kernel, and not one for each of its terms.")
    fused_accumulation: bool = Field(False, description="A matmul adds its weight's gradient straight to the total.")
    resident_gradients: bool = Field(False, description="Gradients keep their memory from one step to the next.")
    gradient_copies: Annotated[int, Field(ge=0, le=8)] = Field(
        0, description="16-bit copies that are kept beside resident gradients, such as `.grad` and DDP's buckets."
    )
    activation_overlap: Annotated[float, Field(ge=0, le=1)] = Field(
        0.0, description="The share of the time of the activations' collectives that hides behind matmuls."
    )
    scattered_messages: bool = Field(
        False, description="Devices with equal copies each send a part to the next stage, which gathers the parts."
    )
    host_us: Annotated[float, Field(ge=0, le=1e6)] = Field(
        0.0, description="The host's time for each kernel or collective. It shows once the device runs out of work."
    )
