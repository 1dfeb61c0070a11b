"""Each kind of parallelism, and their combinations, on eight gloo ranks against three optimizer steps on one device."""

import functools

import pytest
import torch
from torch import nn
from torch.optim import AdamW

import shardwright
from tests.spmd_runtime.training.models import (
    ADAMW,
    VOCABULARY,
    OneDevice,
    assert_close,
    assert_copies_agree,
    batches,
    train,
)
from tests.spmd_runtime.training.pool import on_ranks, pools

DATA = batches(3, batch=8, sequence=16)
PIPELINE = {"pp": 2, "tp": 2, "micro_batch": 1}


@pytest.fixture(scope="module", autouse=True)
def free_the_eight_ranks():
    yield
    if 8 in pools:
        pools.pop(8).close()


@functools.cache
def reference(kind):
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 4, "num_key_value_heads": 2}
    own = {
        "llama": {"num_hidden_layers": 4, "tie_word_embeddings": True},
        "mixtral": {"num_hidden_layers": 2, "num_local_experts": 4},
    }
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=VOCABULARY, use_cache=False, initializer_range=0.2, **sizes, **own[kind]
    )
    model = transformers.AutoModelForCausalLM.from_config(config).train()
    one = OneDevice(model, lambda model, tokens, labels: model(input_ids=tokens, labels=labels).loss)
    curve = train(one, one.optimizer(AdamW, **ADAMW), DATA)
    graph = shardwright.capture(model, kwargs={"input_ids": DATA[0][0], "labels": DATA[0][1]})
    return graph, without_code(model), curve, one.state_dict()


def without_code(model):
    """The tensors under the same names, which spares eight ranks the import of transformers."""
    bare = nn.Module()
    bare._parameters, bare._buffers = model._parameters, model._buffers
    bare._non_persistent_buffers_set = model._non_persistent_buffers_set
    bare._modules = {name: without_code(child) for name, child in model.named_children()}
    return bare


@on_ranks(8)
def train_on_eight(model, plan):
    trainer = shardwright.parallelize(model, plan)
    curve = train(trainer, trainer.optimizer(AdamW, **ADAMW), DATA)
    assert_copies_agree(trainer)
    assert_close(trainer.step_share(*(each[trainer.samples] for each in DATA[0])), trainer.evaluate(*DATA[0]))
    return curve, trainer.state_dict()


@pytest.mark.parametrize(
    ("kind", "recipe"),
    [
        ("llama", PIPELINE | {"fsdp": 2, "virtual_stages": 1, "recompute": "full", "sequence_parallel": True}),
        ("llama", PIPELINE | {"dp": 2, "zero": 1, "virtual_stages": 2, "recompute": "selective"}),
        ("llama", {"cp": 4, "dp": 2, "zero": 2, "micro_batch": 2}),
        ("mixtral", {"dp": 4, "ep": 4, "tp": 2}),
    ],
    ids=["1F1B", "interleaved", "context", "experts"],
)
def test_three_optimizer_steps_equal_one_device(kind, recipe):
    graph, model, curve, weights = reference(kind)
    plan = shardwright.plan(graph=graph, cluster="cpu:1x8", recipe=recipe)
    assert len(plan.program.stages) == recipe.get("pp", 1) * recipe.get("virtual_stages", 1)
    assert ("ep" in recipe) == any(kernel.dispatch_axes for kernel in plan.program.kernels)
    assert_close(train_on_eight(model, plan), (curve, weights))
