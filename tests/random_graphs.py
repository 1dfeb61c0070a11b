"""Graphs written twice at once: as Shardwright ops, and as plain PyTorch calls that serve as the reference."""

import random

import torch
from torch.nn import functional

import shardwright


class Twin:
    """Builds a graph, and computes each op eagerly in float64 as it goes."""

    def __init__(self, seed=0):
        self.generator = torch.Generator().manual_seed(seed)
        self.graph = {"inputs": [], "parameters": [], "ops": []}
        self.values, self.given = {}, {}

    def source(self, kind, shape, requires_grad=True, high=None, name=None, value=None):
        name = name or f"{kind[0]}{len(self.values)}"
        if value is None and high:
            value = torch.randint(high, shape, generator=self.generator)
        elif value is None:
            scale = shape[0] ** -0.5 if kind == "parameters" and len(shape) == 2 else 1
            value = torch.randn(shape, generator=self.generator, dtype=torch.float64) * scale
        requires_grad = requires_grad and value.is_floating_point()
        dtype = str(value.dtype).removeprefix("torch.")
        self.graph[kind].append({"name": name, "shape": list(shape), "dtype": dtype, "requires_grad": requires_grad})
        self.given[name], self.values[name] = value, value.clone().requires_grad_(requires_grad)
        return name

    def weight(self, *shape, **options):
        return self.source("parameters", shape, **options)

    def input(self, *shape, requires_grad=False, **options):
        return self.source("inputs", shape, requires_grad, **options)

    def op(self, op, inputs, function, name=None, **attrs):
        name = name or f"{op}{len(self.values)}"
        self.graph["ops"].append({"name": name, "op": op, "inputs": list(inputs), "attrs": attrs})
        self.values[name] = function(*(self.values[each] for each in inputs))
        return name

    def shape(self, name):
        return list(self.values[name].shape)

    def linear(self, x, width, weight=None):
        return self.op("matmul", [x, weight or self.weight(self.shape(x)[-1], width)], torch.matmul)

    def reshape(self, x, *shape):
        return self.op("reshape", [x], lambda t: t.reshape(shape), shape=shape)

    def transpose(self, x, *perm):
        return self.op("transpose", [x], lambda t: t.permute(perm), perm=perm)

    def norm(self, x):
        weight = self.weight(width := self.shape(x)[-1])
        return self.op("rms_norm", [x, weight], lambda t, w: functional.rms_norm(t, [width], w, 1e-6))

    def attention(self, x, heads, key_heads, head_dim):
        batch, seq, width = self.shape(x)
        parts = [
            self.transpose(self.reshape(self.linear(x, count * head_dim), batch, seq, count, head_dim), 0, 2, 1, 3)
            for count in (heads, key_heads, key_heads)
        ]

        def attend(*operands):
            return functional.scaled_dot_product_attention(*operands, is_causal=True, enable_gqa=True)

        mixed = self.transpose(self.op("attention", parts, attend, causal=True), 0, 2, 1, 3)
        return self.linear(self.reshape(mixed, batch, seq, heads * head_dim), width)

    def cross_entropy(self, logits, labels):
        def loss(scores, classes):
            return functional.cross_entropy(scores.flatten(0, -2), classes.flatten())

        return self.op("cross_entropy", [logits, labels], loss, name="loss")

    def finish(self, *outputs):
        self.graph["outputs"] = list(outputs)
        self.expected = {name: self.values[name].detach() for name in outputs}
        leaves = [name for name in self.given if self.values[name].requires_grad]
        if self.values[outputs[0]].requires_grad and not self.values[outputs[0]].dim():
            found = torch.autograd.grad(
                self.values[outputs[0]], [self.values[name] for name in leaves], materialize_grads=True
            )
            self.expected |= {f"grad.{name}": gradient for name, gradient in zip(leaves, found, strict=True)}
        return self

    def assert_matched_by(self, plan):
        found = shardwright.simulate(plan, self.given)
        for name, expected in self.expected.items():
            if plan.mode == "train" or not name.startswith("grad."):
                torch.testing.assert_close(
                    found[name], expected, rtol=1e-7, atol=1e-9, msg=lambda text, name=name: f"{name}: {text}"
                )


def language_model(layers=4, batch=8, seq=8, width=16, vocabulary=21, heads=4, key_heads=2, skip=False):
    """Tied embeddings, grouped causal attention, and labels of which one whole sample is ignored."""
    twin = Twin()
    table, tokens = twin.weight(vocabulary, width, name="table"), twin.input(batch, seq, high=vocabulary, name="tokens")
    classes = torch.randint(vocabulary, (batch, seq), generator=twin.generator)
    classes[0], classes[1, 2:] = -100, -100
    labels = twin.input(batch, seq, value=classes, name="labels")
    x = first = twin.op("embedding", [table, tokens], lambda weights, ids: weights[ids])
    for _ in range(layers):
        x = twin.op("add", [x, twin.attention(twin.norm(x), heads, key_heads, width // heads)], torch.add)
        inner = twin.op("silu", [twin.linear(twin.norm(x), 2 * width)], functional.silu)
        x = twin.op("add", [x, twin.linear(inner, width)], torch.add)
    x = twin.op("add", [x, first], torch.add) if skip else x
    logits = twin.op("matmul", [twin.norm(x), table], lambda a, b: a @ b.T, transpose_b=True, name="logits")
    return twin.finish(twin.cross_entropy(logits, labels))


def random_network(seed, batch=None, mixes_samples=True):
    """A few random ops on [batch, length, width] tensors of awkward sizes, with branches that join again."""
    draw, twin = random.Random(seed), Twin(seed)
    shape = [batch or draw.choice([1, 2, 5, 6]), draw.choice([1, 4, 7, 12]), draw.choice([2, 6, 9])]
    made = [twin.input(*shape, requires_grad=draw.random() < 0.5)]
    made.append(twin.linear(made[0], draw.choice([4, 6])))
    for _ in range(draw.randint(2, 8)):
        made.append(_random_op(twin, draw, draw.choice(made[-2:]), made, 0 if mixes_samples else 1))
    x = made[-1]
    if draw.random() < 0.5:
        loss = twin.op("mse_loss", [x, twin.input(*twin.shape(x))], functional.mse_loss, name="loss")
    else:
        loss = twin.cross_entropy(x, twin.input(*twin.shape(x)[:2], high=twin.shape(x)[2]))
    return twin.finish(loss, *draw.sample(made, draw.randint(0, 2)))


def _random_op(twin, draw, x, made, first_axis):
    batch, length, width = shape = twin.shape(x)
    axis = draw.randint(first_axis, 2)
    alike = draw.choice([name for name in made if twin.shape(name) == shape])
    stop = draw.randint(1, shape[1])

    def reduced(op, function):
        return twin.op(
            "sub", [x, twin.op(op, [x], lambda t: function(t, axis, keepdim=True), axis=axis, keepdims=True)], torch.sub
        )

    def convolved():
        kernel, stride = twin.weight(draw.choice([2, 5]), length, 3), draw.randint(1, 2)
        return twin.op(
            "conv",
            [x, kernel],
            lambda t, w: functional.conv1d(t, w, stride=stride, padding=2),
            strides=stride,
            padding=2,
        )

    def used_twice():
        weight = twin.weight(width, width, requires_grad=draw.random() < 0.8)
        return twin.linear(twin.op("tanh", [twin.linear(x, width, weight)], torch.tanh), width, weight)

    choices = [
        lambda: twin.linear(x, draw.choice([1, 3, 8])),
        lambda: twin.op("add", [x, twin.weight(width)], torch.add),
        lambda: twin.op("add", [x, alike], torch.add),
        lambda: twin.op("mul", [x, alike], torch.mul),
        lambda: twin.op("add", [x], lambda t: t + 10, scalar=10),
        lambda: twin.op("mul", [x, twin.op("detach", [alike], torch.detach)], torch.mul),
        lambda: twin.op("gelu", [x], functional.gelu),
        lambda: twin.op("softmax", [x], lambda t: t.softmax(axis), axis=axis),
        lambda: twin.op("cumsum", [x], lambda t: t.cumsum(1), axis=1),
        lambda: twin.op("slice", [x], lambda t: t[:, stop // 2 : stop : 2], axis=1, start=stop // 2, stop=stop, step=2),
        lambda: twin.op("concat", [x, alike], lambda *parts: torch.cat(parts, 2), axis=2),
        lambda: twin.reshape(twin.reshape(x, batch * length, width), batch, width, length),
        lambda: twin.transpose(x, 0, 2, 1),
        lambda: twin.norm(x),
        lambda: twin.attention(x, 4, draw.choice([1, 2, 4]), 2),
        lambda: reduced("mean", torch.mean),
        lambda: reduced("sum", torch.sum),
        lambda: reduced("max", torch.amax),
        convolved,
        used_twice,
    ]
    return draw.choice(choices)()
