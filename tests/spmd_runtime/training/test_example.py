import runpy
import sys
from pathlib import Path
from unittest.mock import patch

from benchmarks.service_processes import Replica, wait_for
from tests.spmd_runtime.training.pool import on_ranks

EXAMPLE = Path(__file__).parents[3] / "examples" / "train_gpt2.py"


@on_ranks(2)
def run_example(*arguments):
    with patch.object(sys, "argv", [str(EXAMPLE), *map(str, arguments)]):
        return runpy.run_path(str(EXAMPLE))["losses"]


def test_the_example_gets_its_plan_from_a_service_and_matches_one_process(tmp_path):
    """With a GPT-2 small enough to need no download."""
    import transformers

    with Replica(tmp_path) as service:
        letters = {letter: number for number, letter in enumerate(["<|endoftext|>", *"abcdefghijklmnopqrstuvwxyz"])}
        transformers.GPT2Tokenizer(vocab=letters, merges=[]).save_pretrained(tmp_path / "in")
        config = transformers.GPT2Config(n_layer=1, n_embd=16, n_head=2, vocab_size=27, bos_token_id=0, eos_token_id=0)
        transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path / "in")
        (tmp_path / "text").write_text("thequickbrownfoxjumpsoverthelazydog" * 40)
        wait_for(service.is_ready)
        files = ("--model", tmp_path / "in", "--text", tmp_path / "text", "--output", tmp_path / "out")
        losses = run_example("--url", service.url, "--check", *files)
    assert len(losses) == 5 and losses[-1] < losses[0]
    assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out").config.n_embd == 16
