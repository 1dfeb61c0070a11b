"""The docs' examples run, their commands exist as written, and their links lead somewhere."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
import safetensors.numpy
import torch
import transformers
import typer
from typer.testing import CliRunner

import shardwright
from shardwright.cli import app

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.fixture(autouse=True)
def no_group_left():
    """`parallelize` makes a process group, which later tests would adopt."""
    yield
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", page.read_text(), re.MULTILINE | re.DOTALL)


def commands(page):
    lines = "".join(blocks(page, "(?:sh|bash|console)")).replace("\\\n", " ").splitlines()
    # Square brackets mark a synopsis, and what follows a redirection belongs to the shell.
    typed = (re.split(r" [&>|]", line)[0] for line in lines if line.startswith("shardwright ") and " [" not in line)
    return [shlex.split(line, comments=True)[1:] for line in typed]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_options_exist(page):
    for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists(), target
    for name, *arguments in commands(page):
        known = {
            flag
            for option in typer.main.get_command(app).commands[name].params
            for flag in (*option.opts, *option.secondary_opts)
        }
        assert {each.split("=")[0] for each in arguments if each.startswith("-")} <= known, name


def test_the_readmes_commands_run(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    for arguments in commands(ROOT / "README.md"):
        result = CliRunner().invoke(app, arguments, catch_exceptions=False)
        assert result.exit_code == 0, result.output
    assert "<svg" in (tmp_path / "report.html").read_text()


def language_model():
    config = transformers.LlamaConfig(
        hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2, vocab_size=16, mlp_bias=True
    )
    model, tokens = transformers.LlamaForCausalLM(config), torch.randint(16, (2, 8))
    graph = shardwright.capture(model, kwargs={"input_ids": tokens, "labels": tokens})
    (plan := shardwright.plan(graph=graph, cluster="cpu:1")).save("plan.json")
    model.save_pretrained("path/to/llama")
    return {
        "model": model,
        "config": config,
        "tokens": tokens,
        "plan": plan,
        "cluster": "cpu:1",
        "batches": [(tokens, tokens)] * 2,
    }


def trainer():
    given = language_model()
    dataset = torch.utils.data.TensorDataset(given["tokens"], given["tokens"])
    return (
        given
        | vars(torch.utils.data)
        | {"trainer": shardwright.parallelize(given["model"], given["plan"]), "dataset": dataset}
    )


def classifier():
    model = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.BatchNorm1d(3))
    images, labels = torch.randn(8, 4), torch.randint(3, (8,))
    plan = shardwright.plan(
        graph=shardwright.capture(model, (images, labels), loss=torch.nn.functional.cross_entropy), cluster="cpu:1"
    )
    return {"model": model, "images": images, "plan": plan, "trainer": shardwright.parallelize(model, plan)}


def onnx_file():
    shapes = {"x": {0: "batch", 1: "sequence"}}
    torch.onnx.export(
        torch.nn.Linear(4, 3),
        (torch.zeros(2, 5, 4),),
        "model.onnx",
        input_names=["x"],
        dynamic_axes=shapes,
        dynamo=False,
    )
    return {"inputs": {"x": torch.randn(8, 128, 4).numpy()}, "safetensors": safetensors}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("page", "numbers", "setting", "result"),
    [
        ("../README.md", [0], language_model, "loss"),
        ("requests.md", [0], dict, "plan"),
        ("solver.md", [0], dict, "solution"),
        ("onnx.md", [0, 1], onnx_file, "outputs"),
        ("training.md", [0, 1], language_model, "loss"),
        ("training.md", [2, 3], trainer, "loss"),
        ("training.md", [4], classifier, "logits"),
    ],
)
def test_python_examples_run(page, numbers, setting, result, tmp_path, monkeypatch):
    """Each setting supplies what its examples leave to the reader, such as a model."""
    monkeypatch.chdir(tmp_path)
    names = {"shardwright": shardwright, "torch": torch, "transformers": transformers, **setting()}
    for number in numbers:
        exec(blocks(ROOT / "docs" / page, "python")[number], names)
    assert names[result] is not None
