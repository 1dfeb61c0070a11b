import pytest
import torch
import torch.nn.functional as F
from torch import nn

import shardwright
from planner.errors import InvalidInputError
from planner.graph.typed import infer_types
from spmd_runtime.training.padding import padded
from tests.spmd_runtime.training.models import VOCABULARY, assert_close, batches


class Tagger(nn.Module):
    def __init__(self, loss):
        super().__init__()
        self.embedding, self.loss = nn.Embedding(VOCABULARY, VOCABULARY), loss

    def forward(self, tokens, labels):
        return self.loss(self.embedding(tokens), tokens, labels)


def entropy(logits, labels, **options):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), **options)


def attend(x, causal):
    return F.scaled_dot_product_attention(*[x[:, None]] * 3, is_causal=causal).squeeze(1)


LOSSES = {
    "plain": (lambda x, tokens, labels: entropy(x, labels), "both"),
    "summed": (lambda x, tokens, labels: entropy(x, labels, reduction="sum"), "both"),
    "shifted by padding": (lambda x, tokens, labels: entropy(x, F.pad(labels, (0, 1), value=-100)[:, 1:]), "both"),
    "causal": (lambda x, tokens, labels: entropy(attend(x, True), labels), "both"),
    "bidirectional": (lambda x, tokens, labels: entropy(attend(x, False), labels), "batch"),
    "shifted right": (lambda x, tokens, labels: entropy(x[:, 1:], labels[:, :-1]), "batch"),
    "last position": (lambda x, tokens, labels: F.cross_entropy(x[:, -1], labels[:, -1]), "batch"),
    "pooled": (lambda x, tokens, labels: entropy(x + x.mean(1, keepdim=True), labels), "batch"),
    "tokens as labels": (lambda x, tokens, labels: entropy(x, tokens), "neither"),
    "mean over all": (lambda x, tokens, labels: entropy(x, labels, reduction="none").mean(), "neither"),
    "penalty": (lambda x, tokens, labels: entropy(x, labels) + x.square().mean(), "neither"),
}


@pytest.mark.parametrize("name", LOSSES)
def test_padding_is_exact_or_refused(name):
    loss, allowed = LOSSES[name]
    model = Tagger(loss)
    graph = infer_types(shardwright.capture(model, batches(1)[0]))
    for short_in, shape in (("batch", (3, 8)), ("sequence", (4, 5))):
        batch = dict(zip(("tokens", "labels"), batches(1, *shape)[0], strict=True))
        if allowed in ("both", short_in):
            assert_close(model(**padded(graph, batch)), model(**batch))
        else:
            with pytest.raises(InvalidInputError, match="Padding would change the result"):
                padded(graph, batch)


@pytest.mark.parametrize("shapes", [[(5, 8)] * 2, [(0, 8)] * 2, [(8,)] * 2, [(3, 8), (2, 8)]], ids=str)
def test_shapes_that_cannot_be_padded(shapes):
    graph = infer_types(shardwright.capture(Tagger(LOSSES["plain"][0]), batches(1)[0]))
    tokens, labels = (torch.ones(shape, dtype=torch.int64) for shape in shapes)
    with pytest.raises(InvalidInputError, match=r"cannot be padded|one length for both"):
        padded(graph, {"tokens": tokens, "labels": labels})
