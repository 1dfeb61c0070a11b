"""Graphs from configs alone."""

import json
import re

import pytest
import torch
import transformers

from planner.errors import InvalidInputError
from planner.frontends.hub import read_config
from planner.frontends.pytorch import capture, huggingface
from planner.frontends.pytorch.huggingface import capture_spec
from planner.frontends.untrusted_config import checked_config
from planner.graph.typed import infer_types
from planner.request import ModelSpec
from tests.models.zoo import DECODER, ENCODER

LLAMA = {"model_type": "llama", **DECODER}


def graph_of(config, train=True, **fields):
    return capture_spec(ModelSpec(hf_config=config, **{"batch": 4, "seq": 16} | fields), train)


def layers_of(graph):
    """Each layer's ops without their index, after checking that no other op comes between them."""
    indices = [int(found[1]) if (found := re.match(r"model\.layers\.(\d+)", op.name)) else None for op in graph.ops]
    inside = indices[indices.index(0) : len(indices) - indices[::-1].index(max(filter(None, indices)))]
    assert inside == sorted(inside)
    return [
        [
            (op.name.split(".", 3)[3], op.op, op.attrs)
            for op, index in zip(graph.ops, indices, strict=True)
            if index == layer
        ]
        for layer in range(inside[-1] + 1)
    ]


@pytest.mark.parametrize("padded", [False, True])
def test_llama_layers_are_equal_contiguous_and_coarse(padded):
    first, *others = layers_of(graph_of(LLAMA | {"num_hidden_layers": 3}, padded=padded))
    assert others == [first, first]
    assert len(first) == 24
    assert ("self_attn.q_proj", "matmul", {"transpose_b": True}) in first


def test_layers_that_differ_stay_different():
    kinds = ["sliding_attention", "full_attention"] * 2
    config = DECODER | {"model_type": "qwen2", "num_hidden_layers": 4, "layer_types": kinds}
    layers = layers_of(graph_of(config | {"use_sliding_window": True, "sliding_window": 5}))
    assert [attrs.get("window") for layer in layers for _, op, attrs in layer if op == "attention"] == [5, None] * 2

    experts = {"model_type": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
    layers = layers_of(graph_of(DECODER | experts | {"num_hidden_layers": 3, "mlp_only_layers": [0]}))
    assert [any(op == "moe" for _, op, _ in layer) for layer in layers] == [False, True, True]


def test_a_config_gives_the_graph_of_the_real_model():
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**LLAMA))
    tokens = torch.zeros(4, 16, dtype=torch.long)
    real, planned = capture(model, kwargs={"input_ids": tokens, "labels": tokens}), graph_of(LLAMA)
    assert (real.ops, real.parameters, real.buffers) == (planned.ops, planned.parameters, planned.buffers)
    assert [(source.batch_dim, source.seq_dim) for source in planned.inputs] == [(0, 1), (0, 1)]


@pytest.mark.parametrize("key", ["dtype", "torch_dtype"])
def test_the_configs_dtype_is_kept_and_the_logits_are_not_copied(key):
    graph = graph_of(LLAMA | {key: "bfloat16"})
    types = infer_types(graph).types
    assert {parameter.dtype for parameter in graph.parameters} == {"bfloat16"}
    assert (graph.ops[-1].inputs[0], types["lm_head"].dtype, types["loss"].dtype) == ("lm_head", "bfloat16", "float32")


@pytest.mark.parametrize(
    ("config", "fields", "name", "inputs"),
    [
        ({"model_type": "bert", **ENCODER}, {}, "BertForMaskedLM", [(4, 16), (4, 16)]),
        (
            {"model_type": "bert", **ENCODER},
            {"task": "question_answering"},
            "BertForQuestionAnswering",
            [(4, 16), (4,), (4,)],
        ),
        (
            LLAMA | {"architectures": ["LlamaForSequenceClassification"]},
            {},
            "LlamaForSequenceClassification",
            [(4, 16), (4,)],
        ),
        (
            {"model_type": "t5", "num_layers": 1, "decoder_start_token_id": 0},
            {"target_seq": 5},
            "T5ForConditionalGeneration",
            [(4, 16), (4, 5)],
        ),
        (
            {"model_type": "resnet", "depths": [1] * 4},
            {"image_size": 64},
            "ResNetForImageClassification",
            [(4, 3, 64, 64), (4,)],
        ),
        ({"model_type": "whisper"}, {}, "WhisperForConditionalGeneration", [(4, 80, 3000), (4, 16)]),
    ],
)
def test_each_task_gets_its_usual_inputs(config, fields, name, inputs):
    graph = graph_of(config, **fields)
    assert (graph.name, [source.shape for source in graph.inputs], graph.outputs) == (name, inputs, ("loss",))


def test_inference_has_no_labels_and_no_dropout():
    graph = graph_of({"model_type": "gpt2", "n_layer": 1}, train=False)
    assert ([source.name for source in graph.inputs], graph.outputs) == (["input_ids"], ("logits",))
    assert not any(node.rule.random for node in infer_types(graph).nodes.values())


def test_code_that_a_config_names_is_not_run(tmp_path):
    (tmp_path / "modeling.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    remote = {"auto_map": {"AutoModelForCausalLM": "modeling.Model"}, "_name_or_path": str(tmp_path)}
    kernels = {"attn_implementation": "owner/kernel", "_attn_implementation": "owner/kernel"}
    assert graph_of(LLAMA | remote | kernels) == graph_of(LLAMA)
    with pytest.raises(InvalidInputError, match="remote code is never run"):
        graph_of({"model_type": "my_own", **remote})
    assert not (tmp_path / "ran").exists()


def test_no_config_is_read_while_a_model_is_built(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    with huggingface._sealed(), pytest.raises(InvalidInputError, match="is not read"):
        transformers.AutoConfig.from_pretrained(tmp_path)
    assert transformers.AutoConfig.from_pretrained(tmp_path).hidden_size == 24


def test_no_hub_kernel_is_loaded_while_a_model_is_built():
    kernels = pytest.importorskip("kernels")
    with huggingface._sealed():
        for load in (kernels.get_kernel, transformers.integrations.hub_kernels.get_kernel):
            with pytest.raises(InvalidInputError, match="is not read"):
                load("owner/kernel")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (LLAMA | {"num_hidden_layers": 10**9}, "num_hidden_layers is 1000000000; the limit"),
        (LLAMA | {"num_labels": 10**9}, "num_labels"),
        ({"model_type": "resnet", "depths": [1, 10**7]}, "depths"),
        ({"model_type": "gemma3", "text_config": {"num_hidden_layers": 10**9}}, r"text_config\.num_hidden_layers"),
        (LLAMA | {"hidden_size": "wide"}, "does not make a llama model"),
        (LLAMA | {"quantization_config": {"bits": 4}}, "quantized"),
        ({"model_type": "detr", "backbone": "some/folder"}, "backbone"),
        ({"model_type": "lama"}, "Did you mean 'llama'"),
        ({"model_type": "clip_text_model"}, "shardwright.capture"),
    ],
)
def test_a_bad_config_is_refused(config, message):
    with pytest.raises(InvalidInputError, match=message):
        graph_of(config)


def test_a_text_model_needs_a_length():
    with pytest.raises(InvalidInputError, match="--seq"):
        graph_of(LLAMA, seq=None)


def test_configs_are_read_from_files_folders_and_the_hub(tmp_path, monkeypatch):
    path = tmp_path / "config.json"
    path.write_text(json.dumps(LLAMA, indent=1), encoding="utf-8-sig", newline="\r\n")
    asked = []
    monkeypatch.setattr(
        "huggingface_hub.hf_hub_download", lambda *args, revision: asked.append((*args, revision)) or path
    )
    assert read_config(path) == read_config(tmp_path) == read_config("owner/model@v2") == LLAMA
    assert asked == [("owner/model", "config.json", "v2")]
    for missing in ("absent.json", "./absent", tmp_path / "absent"):
        with pytest.raises(InvalidInputError, match="no file or folder"):
            read_config(missing)
    path.write_text("{}")
    with pytest.raises(InvalidInputError, match="model_type"):
        read_config(tmp_path)


def test_a_config_as_python_holds_it():
    config = transformers.AutoConfig.for_model(**LLAMA)
    assert graph_of(config.to_dict()) == graph_of(config) == graph_of(LLAMA)


@pytest.mark.parametrize(("wrong", "right"), [("hiden_size", "hidden_size"), ("num_layers", "num_hidden_layers")])
def test_a_misspelt_size_is_not_replaced_by_the_default(wrong, right):
    with pytest.raises(InvalidInputError, match=f"Did you mean '{right}'"):
        graph_of({wrong if key == right else key: value for key, value in LLAMA.items()})


@pytest.mark.parametrize("infinity", [float("inf"), {"__float__": "Infinity"}])
def test_infinity_as_each_release_of_transformers_saves_it(infinity):
    spec = ModelSpec(hf_config={"time_step_limit": [0.0, infinity]}, batch=1)
    sent = json.loads(json.dumps(spec.hf_config, allow_nan=False))
    assert checked_config(sent) == {"time_step_limit": [0.0, float("inf")]}
