"""Training steps of full-size models on one GPU: the estimate, the measurement, and plain PyTorch beside them.

    python -m benchmarks.one_device [--cluster h100-sxm:1x1] [--models NAME ...] [--profiles FOLDER]

Both sides hold float32 weights, compute in bfloat16 and use fused AdamW, and their first losses must agree. `--tiny`
shrinks the models, so that the script can be tried on a CPU.
"""

import argparse
import gc
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

import shardwright
from spmd_runtime.training.group import joined
from spmd_runtime.training.profiling import peak_memory_bytes

Batch = dict[str, Tensor]
_LOSS_TOLERANCE = 0.02
_TIMED_STEPS = 5


@dataclass(frozen=True)
class Case:
    kind: str
    """What follows `AutoModelFor`."""
    config: dict[str, Any]
    batch: int
    size: int
    """The sequence's length, or an image's side."""
    request: dict[str, Any] = field(default_factory=dict)


def _decoder(kind: str, layers: int, hidden: int, feed_forward: int, vocabulary: int, **more: int) -> dict[str, Any]:
    sizes = {"num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": feed_forward}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8}
    return {"model_type": kind, "vocab_size": vocabulary, "use_cache": False} | sizes | heads | more


_GPT2 = {"model_type": "gpt2", "use_cache": False, "attn_pdrop": 0.0, "resid_pdrop": 0.0, "embd_pdrop": 0.0}
_NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
_LLAMA_1B = _decoder("llama", 16, 2048, 8192, 128_256, tie_word_embeddings=True)
CASES = {
    "GPT-2": Case("CausalLM", _GPT2, 16, 1024),
    "GPT-2, one short sample": Case("CausalLM", _GPT2, 1, 128),
    "Llama 1B": Case("CausalLM", _LLAMA_1B, 4, 2048),
    "Llama 1B, recomputed": Case("CausalLM", _LLAMA_1B, 4, 2048, {"recipe": {"recompute": "full", "micro_batch": 2}}),
    "Llama 8B, 4 layers": Case("CausalLM", _decoder("llama", 4, 4096, 14_336, 128_256), 1, 8192),
    "Mixtral, narrow": Case("CausalLM", _decoder("mixtral", 4, 2048, 4096, 32_000), 4, 2048),
    "BERT": Case("MaskedLM", {"model_type": "bert"} | _NO_DROPOUT, 32, 512),
    "ViT": Case("ImageClassification", {"model_type": "vit", "num_labels": 1000} | _NO_DROPOUT, 128, 224),
    "ResNet-50": Case("ImageClassification", {"model_type": "resnet", "num_labels": 1000}, 128, 224),
}
_TINY = {"num_hidden_layers": 2, "hidden_size": 192, "intermediate_size": 64, "vocab_size": 512, "image_size": 96}


def _model_and_batch(case: Case, device: torch.device, is_tiny: bool) -> tuple[nn.Module, Batch]:
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**case.config | (_TINY if is_tiny else {}))
    samples, size = (8, 96) if is_tiny else (case.batch, case.size)
    with device:
        model: nn.Module = getattr(transformers, f"AutoModelFor{case.kind}").from_config(config).train()
        if case.kind == "ImageClassification":
            return model, {"pixel_values": torch.randn(samples, 3, size, size), "labels": torch.randint(9, (samples,))}
        tokens = torch.randint(config.vocab_size, (samples, size))
        return model, {"input_ids": tokens, "labels": tokens.clone()}


@dataclass(frozen=True)
class Measured:
    first_loss: float
    time_s: float
    peak_bytes: int


def _measure(
    backward: Callable[[], Tensor], optimizer: torch.optim.Optimizer, device: torch.device, profile: Path | None
) -> Measured:
    def step() -> float:
        loss = backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    first_loss, times_s = step(), []
    step()
    for _ in range(_TIMED_STEPS):
        start = time.perf_counter()
        step()
        times_s.append(time.perf_counter() - start)
    peak_bytes = peak_memory_bytes(step, device)
    if profile:
        with torch.profiler.profile() as profiler:
            step()
        profile.write_text(profiler.key_averages().table("self_device_time_total", 60, max_name_column_width=90))
    return Measured(first_loss, statistics.median(times_s), peak_bytes)


def _plain(model: nn.Module, batch: Batch, device: torch.device, profile: Path | None) -> Measured:
    def backward() -> Tensor:
        with torch.autocast(device.type, torch.bfloat16):
            loss: Tensor = model(**batch).loss
        torch.autograd.backward(loss)
        return loss.detach()

    return _measure(backward, torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True), device, profile)


def _row(name: str, arguments: argparse.Namespace, device: torch.device) -> str:
    case, folder = CASES[name], arguments.profiles
    plain = _plain(*_model_and_batch(case, device, arguments.tiny), device, folder and folder / f"{name} plain.txt")
    gc.collect()
    model, batch = _model_and_batch(case, device, arguments.tiny)
    graph = shardwright.capture(model, kwargs=batch)
    plan = shardwright.plan(graph=graph, cluster=arguments.cluster, training={"precision": "bfloat16"}, **case.request)
    trainer = shardwright.parallelize(model, plan)
    del model
    gc.collect()
    optimizer = trainer.optimizer(torch.optim.AdamW, lr=1e-5)
    ours = _measure(lambda: trainer.step(**batch), optimizer, device, folder and folder / f"{name}.txt")
    torch.testing.assert_close(ours.first_loss, plain.first_loss, rtol=_LOSS_TOLERANCE, atol=0)
    estimate = plan.estimate
    return (
        f"| {name} | {1e3 * estimate.step_time_s:.1f} | {1e3 * ours.time_s:.1f} | {plain.time_s / ours.time_s:.2f} "
        f"| {estimate.peak_memory_bytes / 2**30:.2f} | {ours.peak_bytes / 2**30:.2f} "
        f"| {plain.peak_bytes / ours.peak_bytes:.2f} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cluster", default="h100-sxm:1x1", help="a preset or a calibrated file, with one device")
    parser.add_argument("--models", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--profiles", type=Path, help="a folder for tables of each step's kernels")
    parser.add_argument("--tiny", action="store_true")
    arguments = parser.parse_args()
    print("| Model | Predicted ms | Measured ms | PyTorch / ours | Predicted GiB | Measured GiB | PyTorch / ours |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    with joined() as device:
        for name in arguments.models:
            print(_row(name, arguments, device), flush=True)
            gc.collect()


if __name__ == "__main__":
    main()
