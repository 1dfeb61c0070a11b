"""Fine-tunes GPT-2 with a plan from a running service.

    shardwright serve --port 8000 &
    torchrun --nproc-per-node 2 examples/train_gpt2.py --url http://127.0.0.1:8000 --check

No rank ever holds the whole model: it is built on the meta device, and each rank reads its own slices of the weights.
"""

import argparse
import os
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers
from huggingface_hub import snapshot_download

import shardwright

LEARNING_RATE, MAX_GRADIENT_NORM = 5e-5, 1.0
NO_DROPOUT = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--url", default="http://127.0.0.1:8000", help="the service; its token is SHARDWRIGHT_TOKEN")
parser.add_argument("--model", default="openai-community/gpt2", help="a GPT-2 by name, or its folder")
parser.add_argument("--device", default="h100-sxm" if torch.cuda.is_available() else "cpu", help="a device preset")
parser.add_argument("--text", type=Path, help="a UTF-8 file (default: Python's language reference)")
parser.add_argument("--steps", type=int, default=5)
parser.add_argument("--batch", type=int, default=4)
parser.add_argument("--seq", type=int, default=64)
parser.add_argument("--output", type=Path, help="a folder for the trained model")
parser.add_argument("--check", action="store_true", help="turn dropout off, and compare with one process")
arguments = parser.parse_args()

folder = arguments.model
if not Path(folder).is_dir():
    folder = snapshot_download(folder, allow_patterns=["config.json", "model.safetensors", "tokenizer.json"])
config = transformers.AutoConfig.from_pretrained(folder, use_cache=False, **(NO_DROPOUT if arguments.check else {}))
with torch.device("meta"):
    model = transformers.AutoModelForCausalLM.from_config(config).train()

text = arguments.text.read_text(encoding="utf-8-sig") if arguments.text else "\n".join(topics.values())
tokens = transformers.AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt", verbose=False).input_ids[0]
if len(tokens) < (needed := arguments.steps * arguments.batch * arguments.seq):
    parser.error(f"the text has {len(tokens)} tokens, and these steps need {needed}")
batches = tokens[:needed].view(arguments.steps, arguments.batch, arguments.seq)

# Every rank sends the same request, and the service gives all of them the same plan.
ranks, ranks_per_node = int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
graph = shardwright.capture(model, kwargs={"input_ids": batches[0], "labels": batches[0]})
cluster = {"device": arguments.device, "nodes": ranks // ranks_per_node, "devices_per_node": ranks_per_node}
plan = shardwright.Client(arguments.url).plan({"graph": graph, "cluster": cluster})

trainer = shardwright.parallelize(model, plan, weights=folder)
optimizer = trainer.optimizer(torch.optim.AdamW, lr=LEARNING_RATE)
if trainer.rank == 0:
    print(f"Plan {plan.id}: {plan.parallelism.summary}")
losses = []
for batch in batches:
    losses.append(trainer.step(input_ids=batch, labels=batch).item())
    trainer.clip_grad_norm_(MAX_GRADIENT_NORM)
    optimizer.step()
    optimizer.zero_grad()
    if trainer.rank == 0:
        print(f"step {len(losses)}: loss {losses[-1]:.6f}", flush=True)
if arguments.output:
    trainer.export(arguments.output)

if arguments.check and trainer.rank == 0:
    whole = transformers.AutoModelForCausalLM.from_pretrained(folder, config=config).to(trainer.device).train()
    optimizer = torch.optim.AdamW(whole.parameters(), lr=LEARNING_RATE)
    worst = 0.0
    for batch, sharded_loss in zip(batches.to(trainer.device), losses, strict=True):
        loss = whole(input_ids=batch, labels=batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(whole.parameters(), MAX_GRADIENT_NORM)
        optimizer.step()
        optimizer.zero_grad()
        worst = max(worst, abs(sharded_loss / loss.item() - 1))
    print(f"Largest relative difference from one process: {worst:.1e}")
    if not worst < 1e-4:
        raise SystemExit(1)
