"""Small graphs that between them use every kind of step."""

import shardwright
from tests.support import cluster_of, graph_of, random_plan


def language_model(layers=2, dtype="float32", dropout=0.2, batch=4, seq=12, hidden=16, vocabulary=11):
    """With tied embeddings, grouped heads, dropout and a mean over the labels that are not ignored."""
    shapes, ops, x = {"table": [vocabulary, hidden]}, [("x0", "embedding", ["table", "ids"])], "x0"
    for layer in range(layers):
        at = f"layer{layer}."
        shapes |= {at + "scale": [hidden], at + "q.weight": [hidden, hidden], at + "k.weight": [hidden // 2, hidden]}
        shapes |= {at + "out.weight": [hidden, hidden], at + "out.bias": [hidden]}
        ops.append((at + "norm", "rms_norm", [x, at + "scale"]))
        for name, heads in (("q", 2), ("k", 1)):
            ops += [
                (at + name, "matmul", [at + "norm", f"{at}{name}.weight"], {"transpose_b": True}),
                (f"{at}{name}.split", "reshape", [at + name], {"shape": [batch, seq, heads, hidden // 2]}),
                (f"{at}{name}.heads", "transpose", [f"{at}{name}.split"], {"perm": [0, 2, 1, 3]}),
            ]
        ops += [
            (at + "attend", "attention", [at + "q.heads", at + "k.heads", at + "k.heads"], {"causal": True}),
            (at + "rows", "transpose", [at + "attend"], {"perm": [0, 2, 1, 3]}),
            (at + "joined", "reshape", [at + "rows"], {"shape": [batch, seq, hidden]}),
            (at + "out", "matmul", [at + "joined", at + "out.weight"]),
            (at + "biased", "add", [at + "out", at + "out.bias"]),
            (at + "active", "gelu", [at + "biased"]),
            (at + "scaled", "mul", [at + "active"], {"scalar": 0.5}),
            (at + "dropped", "dropout", [at + "scaled"], {"p": dropout}),
            (at + "sum", "add", [x, at + "dropped"]),
        ]
        x = at + "sum"
    ops += [
        ("logits", "matmul", [x, "table"], {"transpose_b": True}),
        ("loss", "cross_entropy", ["logits", "labels"], {"ignore_index": 3, "dtype": "float32"}),
    ]
    tokens = {"shape": [batch, seq], "dtype": "int64"}
    parameters = {name: {"shape": shape, "dtype": dtype} for name, shape in shapes.items()}
    parameters["table"]["aliases"] = ["head.weight"]
    return graph_of({"ids": tokens, "labels": tokens}, parameters, ops)


def image_model():
    """With halos, batch statistics, a buffer that changes, and an input that needs a gradient."""
    graph = graph_of(
        {"image": {"shape": [3, 2, 9, 7], "requires_grad": True}},
        {"weight": [4, 2, 3, 3], "scale": [4], "unused": [2]},
        [
            ("conv", "conv", ["image", "weight"], {"padding": 1}),
            ("mean", "mean", ["conv"], {"axis": [0, 2, 3]}),
            ("next", "add", ["running", "mean"]),
            ("norm", "batch_norm", ["conv", "scale"]),
            ("pool", "max_pool", ["norm"], {"kernel_size": 3, "strides": 2}),
            ("squared", "mul", ["pool", "pool"]),
            ("loss", "mean", ["squared"]),
        ],
        ["loss", "pool"],
    )
    return graph | {"buffers": [{"name": "running", "shape": [4], "update": "next"}]}


def expert_model():
    return graph_of(
        {"x": {"shape": [4, 3, 8], "requires_grad": True}, "target": [4, 3, 8]},
        {"router": [8, 4], "gate_up": [4, 2, 6, 8], "down": [4, 8, 6]},
        [
            ("scores", "matmul", ["x", "router"]),
            ("choices", "top_indices", ["scores"], {"k": 2}),
            ("gates", "gather", ["scores", "choices"]),
            ("mixed", "moe", ["x", "choices", "gates", "gate_up", "down"]),
            ("loss", "mse_loss", ["mixed", "target"]),
        ],
    )


def plans_on_four_ranks(seeds=range(2)):
    language = language_model(layers=4)
    for seed in seeds:
        yield random_plan(language, (2, 2), seed, micro_batches=2)
        yield random_plan(language, (2,), seed, pipeline_ranks=2, micro_batches=2)
        yield random_plan(language, (2,), seed, pipeline_ranks=2, virtual_stages=2, micro_batches=4)
        yield random_plan(language, (1,), seed, pipeline_ranks=4, micro_batches=4)
        yield random_plan(image_model(), (2, 2), seed)
        yield random_plan(expert_model(), (4,), seed)
    yield random_plan(language_model(dtype="bfloat16"), (2, 2), 0, micro_batches=2)
    yield shardwright.plan({"graph": expert_model(), "cluster": cluster_of(4), "recipe": {"dp": 4, "ep": 2}})
    yield random_plan(language, (2,), 0, pipeline_ranks=2, micro_batches=2, mode="infer")


def one_device_plan(graph, training=None, **recipe):
    recipe = {"recompute": "none", "micro_batch": graph["inputs"][0]["shape"][0], **recipe}
    return shardwright.plan({"graph": graph, "cluster": cluster_of(1), "recipe": recipe, "training": training})
