"""Faults that users of other planners report, as small PyTorch modules with their inputs cut as described."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import shardwright
from tests.models.eager import assert_matches, captured, run_eagerly, tensors_of
from tests.models.zoo import Case, decoder, encoder
from tests.planner.frontends.comparing import Function
from tests.support import cluster_of, random_plan


def cut(dim, devices=2):
    return {"mesh": [devices], "placements": [f"Shard({dim})"]}


def run(model, inputs, pins, devices=2, loss=None, mode="infer"):
    graph = shardwright.capture(model, inputs, loss=loss)
    plan = shardwright.plan({"graph": graph, "cluster": cluster_of(devices), "strategies": pins, "mode": mode})
    given = {source.name: tensor for source, tensor in zip(graph.inputs, inputs, strict=True)}
    return shardwright.simulate(plan, given | model.state_dict())


def test_a_mean_over_uneven_shards():
    assert run(Function(lambda x: x.mean()), [torch.tensor([1.0, 2, 6])], {"loss": [[2]]})["loss"] == 3


def test_flattening_uneven_rows_keeps_their_order():
    found = run(Function(torch.flatten), [torch.arange(24).view(6, 4)], {"tensors.0": cut(0, 4)}, 4)
    assert found["output"].tolist() == list(range(24))


def test_a_linear_layers_bias_is_added_once():
    layer = nn.Linear(4, 1)
    layer.load_state_dict({"weight": torch.ones(1, 4), "bias": torch.ones(1)})
    found = run(nn.Sequential(layer), [torch.ones(1, 4)], {"0": [[1, 2], [1, 2]]}, loss=torch.sum, mode="train")
    assert (found["loss"], found["grad.0.bias"]) == (5, 1)


@pytest.mark.parametrize(("labels", "expected"), [([0, -100, 1, 1], 2), ([-100, -100, 1, 1], 1)])
def test_the_loss_divides_by_all_labels_that_count(labels, expected):
    log_chances = -torch.tensor([[4.0, 1.0]]).expand(4, 2)
    assert (
        run(Function(F.nll_loss), [log_chances, torch.tensor(labels)], {"gather": [[2, 1], [2, 1]]})["loss"] == expected
    )


def test_an_uneven_vocabulary():
    found = run(Function(F.cross_entropy), [torch.zeros(1, 5), torch.tensor([4])], {"loss": [[1, 2], [1]]})
    assert float(found["loss"]) == pytest.approx(math.log(5))


def check_pinned(case, devices, pins):
    plan = shardwright.plan(
        {"graph": captured(case), "cluster": cluster_of(devices), "mesh": [devices], "strategies": pins}
    )
    assert_matches(shardwright.simulate(plan, tensors_of(case)), run_eagerly(case))
    return plan


def test_berts_tied_vocabulary_of_30522_on_8_devices():
    pins = {"bert.embeddings.word_embeddings": [[8, 1], [1, 1]], "cls.predictions.decoder": [[1, 1, 1], [8, 1]]}
    case = encoder("bert", vocab_size=30522, num_hidden_layers=1)
    batch = {name: tensor[:2] * 575 for name, tensor in case.batch.items()}
    plan = check_pinned(Case(case.model, batch), 8, pins)
    assert "cls.predictions.decoder.weight" in plan.graph.parameters[0].aliases


def test_8_query_heads_and_2_key_heads_on_4_devices():
    case = decoder("llama", hidden_size=32, num_attention_heads=8, num_hidden_layers=1)
    plan = check_pinned(case, 4, {"*.q_proj": [[1, 1, 1], [4, 1]], "*.self_attn.attention": cut(1, 4)})
    assert plan.ops["model.layers.0.self_attn.q_proj"].repeat == 1


def test_batch_norm_uses_the_global_batch():
    model = nn.Sequential(nn.BatchNorm1d(1, momentum=1.0, affine=False))
    x = torch.tensor([[0.0], [2], [10], [12]])
    found = run(model, [x], {"0": [[2, 1]]})
    torch.testing.assert_close(found["output"], (x - 6) / math.sqrt(26))
    updates = [float(found[f"update.0.{name}"]) for name in ("running_mean", "running_var", "num_batches_tracked")]
    assert updates == pytest.approx([6, 26 * 4 / 3, 1])


@pytest.mark.parametrize("tracked", [True, False])
def test_batch_norm_rules_out_micro_batches(tracked):
    graph = shardwright.capture(nn.BatchNorm1d(2, track_running_stats=tracked), torch.ones(4, 2), loss=torch.sum)
    with pytest.raises(shardwright.StrategyError, match="batch"):
        shardwright.plan({"graph": graph, "cluster": cluster_of(2), "recipe": {"dp": 2, "micro_batch": 1}})


def test_halves_of_a_cut_tensor_meet_their_partners():
    found = run(Function(lambda x: torch.mul(*x.chunk(2))), [torch.tensor([1.0, 2, 3, 4])], {"tensors.0": cut(0)})
    assert found["output"].tolist() == [3, 8]


def test_argmax_gives_a_global_index():
    for values, expected in (([9.0, 1, 3, 4], 0), ([1.0, 2, 9, 4], 2)):
        assert run(Function(torch.argmax), [torch.tensor(values)], {"output": [[2]]})["output"] == expected


@pytest.mark.parametrize("seed", range(3))
def test_dropout_is_one_mask_however_it_is_cut_repeated_or_recomputed(seed):
    model = nn.Sequential(nn.Linear(16, 16), nn.Dropout(0.5))
    model[0].load_state_dict({"weight": torch.zeros(16, 16), "bias": torch.ones(16)})
    graph = shardwright.capture(model, torch.ones(12, 16), loss=torch.sum, outputs=["output"])
    found = shardwright.simulate(random_plan(graph, (2, 3), seed), {"input": torch.ones(12, 16), **model.state_dict()})
    assert len({tuple(row) for row in found["output"].tolist()}) == 12
    assert found["loss"] == found["output"].sum()
    assert torch.equal(found["grad.0.bias"], found["output"].sum(0))
