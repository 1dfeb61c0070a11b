from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_file, save_model
from torch import nn

import shardwright
from planner.errors import InvalidInputError
from spmd_runtime.training.initialisation import initial_value
from spmd_runtime.training.profiling import peak_memory_bytes
from spmd_runtime.training.tensor_files import Stored
from tests.spmd_runtime.training.models import VOCABULARY, Decoder, assert_close, batches, decoder, plan_for
from tests.spmd_runtime.training.pool import on_ranks


def on_meta(build, *args, **kwargs):
    with torch.device("meta"):
        return build(*args, **kwargs)


@on_ranks(2)
def load_and_evaluate(path):
    model = on_meta(Decoder)
    trainer = shardwright.parallelize(model, plan_for(model, recipe={"tp": 2}), weights=path)
    assert trainer.placed["blocks.0.qkv.weight"].view_shape != model.blocks[0].qkv.weight.shape
    assert all(each.is_meta for each in (*model.parameters(), *model.buffers()))
    return trainer.state_dict(), trainer.evaluate(*batches(1)[0])


def test_slices_come_from_a_file_that_names_a_tied_weight_once(tmp_path):
    save_model(model := decoder(), tmp_path / "weights.safetensors")
    assert_close(load_and_evaluate(tmp_path), (model.state_dict(), model(*batches(1)[0])))


@on_ranks(2)
def test_a_meta_model_starts_the_same_under_every_plan():
    model = on_meta(Decoder)
    plans = [plan_for(model, recipe=recipe) for recipe in ({"tp": 2}, {"pp": 2, "micro_batch": 1})]
    first, second = (shardwright.parallelize(model, plan, seed=3).state_dict() for plan in plans)
    assert_close(first, second, 0)
    assert 0.1 < first["blocks.0.qkv.weight"].abs().max() <= 8**-0.5
    assert not torch.equal(first["blocks.0.qkv.weight"], first["blocks.1.qkv.weight"])
    assert not torch.equal(first["head.weight"], shardwright.parallelize(model, plans[0], seed=4).whole("head.weight"))


@on_ranks(2)
def test_no_rank_holds_the_whole_model(tmp_path):
    model = on_meta(lambda: nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(16))))
    pins = {"*.weight": {"mesh": [2], "placements": ["Shard(0)"]}}
    plan = plan_for(model, (torch.ones(2, 256),), mode="infer", strategies=pins)
    shardwright.parallelize(model, plan).export(tmp_path)
    before = peak_memory_bytes(lambda: None, cpu := torch.device("cpu"))
    peak = peak_memory_bytes(lambda: shardwright.parallelize(model, plan), cpu)
    assert 0.5 <= (peak - before) / (16 * 256 * 256 * 4) < 0.6
    with patch.object(Stored, "read", autospec=True, side_effect=Stored.read) as read:
        shardwright.parallelize(model, plan, weights=tmp_path)
    first = 128 * dist.get_rank()
    assert [call.args[1] for call in read.call_args_list] == [((first, first + 128), (0, 256))] * 16


def test_what_nothing_initialises_is_refused_and_real_tensors_are_left_alone():
    model = on_meta(nn.Linear, 2, 2)
    model.gain, model.bias = nn.Parameter(torch.empty(2, device="meta")), nn.Parameter(torch.full((2,), 7.0))
    model.register_buffer("mask", torch.empty(2, dtype=torch.bool, device="meta"))
    for name in ("gain", "mask"):
        with pytest.raises(InvalidInputError, match=f"{name} is on the meta device, and nothing gives it a value"):
            initial_value(model, name, 0, None)
    assert initial_value(model, "gain", 0, lambda module: module.gain.fill_(2)).tolist() == [2, 2]
    assert model.bias.tolist() == [7, 7]


def test_files_that_do_not_fit_the_model(one_rank, tmp_path):
    model, path = decoder(), tmp_path / "weights.safetensors"
    plan = plan_for(model)
    saved = {name: tensor + 1 for name, tensor in model.state_dict().items() if "unused" not in name}
    for content, message in (
        (saved, r"has no unused\.weight.*fresh="),
        (saved | {"embedding.weight": torch.ones(3)}, r"embedding\.weight has the shape \[3\] in the file"),
    ):
        save_file(content, path)
        with pytest.raises(InvalidInputError, match=message):
            shardwright.parallelize(model, plan, weights=path)
    save_file(saved, path)
    trainer = shardwright.parallelize(model, plan, weights=path, fresh=["unused.*"])
    assert_close(trainer.state_dict(), model.state_dict() | saved, 0)
    path.write_bytes(path.read_bytes()[:-9])
    for wrong in (path, tmp_path / "absent"):
        with pytest.raises(InvalidInputError, match=r"Cannot read .* as safetensors|There is no file"):
            shardwright.parallelize(model, plan, weights=wrong)


@pytest.mark.parametrize("kind", ["gpt2", "mixtral"])
def test_a_hugging_face_folder_goes_in_and_comes_out(one_rank, tmp_path, kind):
    """GPT-2's files lack the base model's prefix. Mixtral's have each expert apart, and not its rope frequencies."""
    import transformers

    sizes = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1, "vocab_size": VOCABULARY}
    sizes |= {"intermediate_size": 8, "num_key_value_heads": 2, "num_local_experts": 11} if kind == "mixtral" else {}
    config = transformers.AutoConfig.for_model(kind, use_cache=False, initializer_range=0.5, **sizes)
    real = transformers.AutoModelForCausalLM.from_config(config).eval()
    (real.transformer if kind == "gpt2" else real).save_pretrained(tmp_path / "in", max_shard_size="4KB")
    model = on_meta(transformers.AutoModelForCausalLM.from_config, config)
    batch = dict(zip(("input_ids", "labels"), batches(1)[0], strict=True))
    plan = shardwright.plan(graph=shardwright.capture(model, kwargs=batch), cluster="cpu:1x1")
    trainer = shardwright.parallelize(model, plan, weights=tmp_path / "in")
    assert_close(trainer.evaluate(batch), real(**batch).loss)
    short = {name: tensor[:3, :5].contiguous() for name, tensor in batch.items()}
    assert_close(trainer.evaluate(trainer.pad(short)), real(**short).loss)
    trainer.export(tmp_path / "out")
    again = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert_close(again.state_dict(), real.state_dict(), 0)
    assert (again.lm_head.weight is again.get_input_embeddings().weight) == config.tie_word_embeddings
    fresh = shardwright.parallelize(model, plan).state_dict()
    for name, tensor in real.state_dict().items():
        assert fresh[name].std() == pytest.approx(tensor.std().item(), rel=0.25), name


def test_a_plan_from_a_config_trains_and_exports_in_another_dtype_than_the_configs(one_rank, tmp_path):
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(vocab_size=VOCABULARY, dtype="bfloat16", architectures=["LlamaModel"], **sizes)
    tokens, labels = batches(1)[0]
    spec = {"hf_config": config, "batch": len(tokens), "seq": tokens.shape[1], "dtype": "fp32"}
    plan = shardwright.plan(model=spec, cluster="cpu:1")
    model = transformers.AutoModelForCausalLM.from_config(config)
    with pytest.raises(InvalidInputError, match="Or build it in float32"):
        shardwright.parallelize(model, plan)
    with pytest.raises(InvalidInputError, match="snapshot_download"):
        shardwright.parallelize(model.float(), plan, weights="owner/name")
    trainer = shardwright.parallelize(model, plan)
    assert_close(trainer.step(tokens, labels), model(tokens, labels=labels).loss.detach())
    trainer.export(tmp_path)
    again = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_close(again.state_dict(), model.state_dict(), 0)
    assert (again.dtype, again.config.architectures) == (torch.float32, ["LlamaForCausalLM"])


def test_a_peft_model_on_meta_starts_as_its_pretrained_base(one_rank, tmp_path):
    import peft
    import transformers

    sizes = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1, "intermediate_size": 8}
    config = transformers.LlamaConfig(vocab_size=VOCABULARY, use_cache=False, initializer_range=0.5, **sizes)
    (real := transformers.LlamaForCausalLM(config)).save_pretrained(tmp_path / "in")
    batch = dict(zip(("input_ids", "labels"), batches(1)[0], strict=True))

    def start(**options):
        adapters = peft.LoraConfig(r=2, target_modules="all-linear", **options)
        model = peft.get_peft_model(on_meta(transformers.LlamaForCausalLM, config), adapters)
        plan = shardwright.plan(graph=shardwright.capture(model, kwargs=batch), cluster="cpu:1x1")
        return shardwright.parallelize(model, plan, weights=tmp_path / "in", fresh=["*lora_*"])

    trainer = start()
    assert_close(trainer.step(batch), real(**batch).loss)
    assert trainer.whole("base_model.model.model.layers.0.mlp.up_proj.lora_B.default.weight", gradient=True).any()
    # With the base's config, `from_pretrained` would find none of the wrapper's names, and give random weights.
    trainer.export(tmp_path / "out")
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["model.safetensors"]
    with pytest.raises(InvalidInputError, match="only plain LoRA"):
        start(use_dora=True)
