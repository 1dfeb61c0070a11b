"""Runs an ONNX file under onnxruntime and under a plan."""

import numpy as np
import onnx
import onnx.parser
import onnxruntime

import shardwright
from tests.support import cluster_of


def saved(folder, text, opset=18, initializers=()):
    """A model from ONNX's text syntax."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}, "local": 1]> {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in initializers)
    onnx.save(model, folder / "model.onnx")
    return folder / "model.onnx"


def random_inputs(graph):
    random = np.random.default_rng(0)

    def drawn(source):
        if source.dtype.startswith("int"):
            return random.choice([-3, -2, -1, 1, 2], source.shape)
        return random.random(source.shape) < 0.7 if source.dtype == "bool" else random.normal(size=source.shape)

    return {source.name: np.asarray(drawn(source), source.dtype) for source in graph.inputs}


def assert_as_onnxruntime(path, found, inputs):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    session = onnxruntime.InferenceSession(path, options)
    for output, wanted in zip(session.get_outputs(), session.run(None, inputs), strict=True):
        np.testing.assert_allclose(found[output.name].numpy(), wanted, rtol=1e-4, atol=2e-5, strict=True)


def sharded(path, graph, inputs, devices=4, **fields):
    plan = shardwright.plan({"graph": graph, "cluster": cluster_of(devices), "mode": "infer", **fields})
    return shardwright.simulate(plan, {**shardwright.load_onnx_weights(path), **inputs})
