"""Small real architectures with batches for them. Sizes are odd where they may be, so that shards are uneven."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import transformers
from torch import nn

BATCH, SEQ, VOCAB = 12, 10, 53
DECODER = {
    "vocab_size": VOCAB,
    "hidden_size": 24,
    "intermediate_size": 36,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
ENCODER = {key: size for key, size in DECODER.items() if key != "num_key_value_heads"}


class Case(NamedTuple):
    model: nn.Module
    batch: dict[str, Any]
    loss: Any = None


def from_config(auto_class, model_type, attention=None, **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **settings)
    for key, rate in vars(config).items():
        if isinstance(rate, float) and ("drop" in key or "jitter" in key):
            setattr(config, key, 0.0)
    model = getattr(transformers, auto_class).from_config(config, attn_implementation=attention)
    with torch.no_grad():
        # Zero biases, unit norms and tiny weights would hide wrong ops.
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    return model.train()


def text(padding=None, seq=SEQ):
    generator = torch.Generator().manual_seed(1)
    tokens = torch.randint(3, VOCAB, (BATCH, seq), generator=generator)
    if not padding:
        return {"input_ids": tokens, "labels": tokens.clone()}
    kept = torch.arange(seq) < torch.randint(1, seq + 1, (BATCH, 1), generator=generator)
    kept = kept.flip(1) if padding == "left" else kept
    return {"input_ids": tokens * kept, "attention_mask": kept.long(), "labels": tokens.masked_fill(~kept, -100)}


def translation(padding=None):
    return text(padding) | {"labels": text(padding and "right", seq=7)["labels"]}


def images(size):
    generator = torch.Generator().manual_seed(2)
    pixels = torch.randn(BATCH, 3, size, size, generator=generator)
    return {"pixel_values": pixels, "labels": torch.randint(5, (BATCH,), generator=generator)}


def decoder(model_type, padding=None, attention=None, **settings):
    return Case(from_config("AutoModelForCausalLM", model_type, attention, **DECODER | settings), text(padding))


def encoder(model_type, padding=None, attention=None, **settings):
    return Case(from_config("AutoModelForMaskedLM", model_type, attention, **ENCODER | settings), text(padding))


def classifier(model_type, size, **settings):
    return Case(from_config("AutoModelForImageClassification", model_type, num_labels=5, **settings), images(size))


def t5(padding=None, attention=None):
    sizes = {"d_model": 24, "d_kv": 4, "d_ff": 36, "num_layers": 2, "num_heads": 6, "decoder_start_token_id": 0}
    return Case(from_config("AutoModelForSeq2SeqLM", "t5", attention, vocab_size=VOCAB, **sizes), translation(padding))


def whisper(padding=None):
    sides = {"layers": 2, "attention_heads": 6, "ffn_dim": 36}
    sizes = {f"{side}_{key}": size for side in ("encoder", "decoder") for key, size in sides.items()}
    model = from_config(
        "AutoModelForSpeechSeq2Seq", "whisper", vocab_size=VOCAB, d_model=24, num_mel_bins=5, max_source_positions=11,
        max_target_positions=16, pad_token_id=0, bos_token_id=1, eos_token_id=2, decoder_start_token_id=1, **sizes,
    )  # fmt: skip
    return Case(model, {"input_features": torch.randn(BATCH, 5, 22), "labels": text(padding)["labels"]})


class UNet(nn.Module):
    """Both of the usual ways up, skip connections, and both kinds of norm."""

    def __init__(self):
        super().__init__()
        self.down = nn.ModuleList([self.block(3, 6, nn.BatchNorm2d(6)), self.block(6, 12, nn.GroupNorm(3, 12))])
        self.bottom = self.block(12, 12, nn.GroupNorm(2, 12))
        self.ups = nn.ModuleList([nn.ConvTranspose2d(12, 12, 2, stride=2), nn.Upsample(scale_factor=2)])
        self.up = nn.ModuleList([self.block(24, 6, nn.BatchNorm2d(6)), self.block(12, 6, nn.InstanceNorm2d(6))])
        self.head = nn.Conv2d(6, 5, 1)

    @staticmethod
    def block(inputs, outputs, norm):
        return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), norm, nn.SiLU(inplace=True))

    def forward(self, pixels):
        skips = []
        for block in self.down:
            skips.append(block(pixels))
            pixels = F.max_pool2d(skips[-1], 2)
        pixels = self.bottom(pixels)
        for up, block in zip(self.ups, self.up, strict=True):
            pixels = block(torch.cat([up(pixels), skips.pop()], 1))
        return self.head(pixels)


def unet():
    torch.manual_seed(0)
    target = torch.randint(5, (BATCH, 12, 12))
    target[::3, 8:] = -100
    return Case(UNet(), {"pixels": images(12)["pixel_values"], "target": target}, F.cross_entropy)


MODELS = {
    "gpt2": lambda: decoder("gpt2", n_positions=16),
    "gpt2-padded": lambda: decoder("gpt2", "right", n_positions=16),
    "llama": lambda: decoder("llama"),
    "llama-padded": lambda: decoder("llama", "left"),
    "qwen2": lambda: decoder("qwen2", tie_word_embeddings=True),
    "qwen2-padded": lambda: decoder("qwen2", "left", use_sliding_window=True, sliding_window=4, max_window_layers=1),
    "mixtral": lambda: decoder("mixtral", num_local_experts=6),
    "mixtral-padded": lambda: decoder("mixtral", "right", num_local_experts=4, output_router_logits=True),
    "bert": lambda: encoder("bert"),
    "bert-padded": lambda: encoder("bert", "right"),
    "t5": t5,
    "t5-padded": lambda: t5("right"),
    "vit": lambda: classifier("vit", 12, image_size=12, patch_size=4, **ENCODER),
    "resnet": lambda: classifier("resnet", 20, embedding_size=6, hidden_sizes=[12, 24], depths=[1, 2]),
    "whisper": whisper,
    "whisper-padded": lambda: whisper("right"),
    "unet": unet,
}
