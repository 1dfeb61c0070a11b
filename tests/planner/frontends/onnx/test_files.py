"""Symbolic dims, external data, functions and branches."""

import numpy as np
import onnx
import pytest

import shardwright
from tests.planner.frontends.onnx.running import assert_as_onnxruntime, random_inputs, saved, sharded

WEIGHT = np.arange(24, dtype=np.float32).reshape(4, 6)


def with_dims(folder, dims):
    return saved(folder, f"g (float[{dims}] x) => (float[] y) {{ y = Relu(x) }}")


@pytest.mark.parametrize(
    ("dims", "given"),
    [
        ("batch_size, sequence_length, 4", {"batch": 2, "seq": 3}),
        ("s0, s1, 4", {"batch": 2, "seq": 3}),
        ("2, rows, ?", {"batch": 2, "dims": {"rows": 3, "x:2": 4}}),
        ("batch, 3, 4", {"batch": 9, "dims": {"batch": 2}}),
    ],
)
def test_symbolic_dims_take_the_given_sizes(tmp_path, dims, given):
    assert shardwright.load_onnx(with_dims(tmp_path, dims), **given).inputs[0].shape == (2, 3, 4)


@pytest.mark.parametrize(
    ("dims", "given", "words"),
    [
        (
            "batch, rows, columns",
            {"batch": 2},
            "without a size: rows, columns. Give --dim rows=SIZE --dim columns=SIZE",
        ),
        ("batch, rows", {"dims": {"row": 2}}, "no dim 'row'. Did you mean 'rows'. The symbolic dims are batch, rows"),
        ("1, 4", {"batch": 8}, "No dim is evidently the one for --batch. Its shapes are all fixed"),
        ("N, 3, height, width", {"batch": 8, "seq": 4}, "No dim is evidently the one for --seq"),
        ("rows", {"dims": {"rows": "many"}}, "must be a whole number"),
    ],
)
def test_unbound_and_unknown_dims_are_listed(tmp_path, dims, given, words):
    with pytest.raises(shardwright.InvalidInputError, match=words):
        shardwright.load_onnx(with_dims(tmp_path, dims), **given)


@pytest.fixture
def external(tmp_path):
    (folder := tmp_path / "model").mkdir()
    path = saved(folder, "g (float[8,4] x) => (float[] y) { y = MatMul(x, w) }", initializers=[("w", WEIGHT)])
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="weights.bin", size_threshold=0)
    return path


def test_external_weights_are_read_to_run_and_not_to_plan(external):
    graph = shardwright.load_onnx(external)
    inputs = random_inputs(graph)
    assert_as_onnxruntime(external, sharded(external, graph, inputs, strategies={"y": [[2, 2], [2, 1]]}), inputs)
    external.with_name("weights.bin").write_bytes(b"short")
    with pytest.raises(shardwright.InvalidInputError, match="too short"):
        shardwright.load_onnx_weights(external)
    external.with_name("weights.bin").unlink()
    assert shardwright.load_onnx(external) == graph
    with pytest.raises(shardwright.InvalidInputError, match=r"'weights\.bin', is missing"):
        shardwright.load_onnx_weights(external)


@pytest.mark.parametrize("way", ["relative", "absolute", "link"])
def test_external_data_comes_only_from_the_models_folder(external, tmp_path, way):
    outside = external.with_name("weights.bin").rename(tmp_path / "outside.bin")
    external.with_name("weights.bin").symlink_to(outside)
    model = onnx.load(external, load_external_data=False)
    location = {"relative": "../outside.bin", "absolute": str(outside), "link": "weights.bin"}[way]
    model.graph.initializer[0].external_data[0].value = location
    external.write_bytes(model.SerializeToString())
    with pytest.raises(shardwright.InvalidInputError, match="outside the model's folder"):
        shardwright.load_onnx_weights(external)


def test_a_model_and_its_data_may_both_be_links_as_in_a_download_cache(external, tmp_path):
    for name in ("model.onnx", "weights.bin"):
        (tmp_path / "snapshot").mkdir(exist_ok=True)
        (tmp_path / "snapshot" / name).symlink_to(external.with_name(name))
    assert np.array_equal(shardwright.load_onnx_weights(tmp_path / "snapshot" / "model.onnx")["w"], WEIGHT)


@pytest.mark.parametrize("content", [b"", b"version https://git-lfs.github.com/spec/v1\n", None])
def test_another_kind_of_file_is_refused(tmp_path, content):
    if content is not None:
        (tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(shardwright.InvalidInputError, match=r"model\.onnx is not a"):
        shardwright.load_onnx(tmp_path / "model.onnx")


@pytest.mark.parametrize("rows", [1, 3])
def test_functions_are_inlined_and_branches_on_shapes_are_taken(tmp_path, rows):
    text = """g (float[rows,4] x) => (float[] y, float[] same) {
        size = Size(x) four = Constant<value = int64 {4}>() is_row = Equal(size, four)
        y = If(is_row) <
            then_branch = a () => (float[] twice) { twice = local.Twice(x) },
            else_branch = b () => (float[] scaled) <float[4] w = {1, 2, 3, 4}> { scaled = Mul(x, w) }
        >
        same = Identity(y)
    }
    <domain: "local", opset_import: ["" : 18]> Twice (value) => (result) { result = Add(value, value) }"""
    path = saved(tmp_path, text)
    graph = shardwright.load_onnx(path, {"rows": rows})
    inputs = random_inputs(graph)
    assert_as_onnxruntime(path, sharded(path, graph, inputs), inputs)


@pytest.mark.parametrize("fill", [-np.inf, -1e4])
def test_a_stored_causal_mask_becomes_causal_attention(tmp_path, fill):
    text = """g (float[2,2,6,4] x) => (float[] y) {
        keys = Transpose<perm = [0,1,3,2]>(x) scores = MatMul(x, keys) masked = Add(scores, mask)
        weights = Softmax(masked) y = MatMul(weights, x)
    }"""
    path = saved(tmp_path, text, initializers=[("mask", np.triu(np.full((1, 1, 6, 6), fill, np.float32), 1))])
    graph = shardwright.load_onnx(path)
    assert [(op.op, op.attrs["causal"], len(op.inputs)) for op in graph.ops] == [("attention", True, 3)]
    inputs = random_inputs(graph)
    assert_as_onnxruntime(path, sharded(path, graph, inputs), inputs)
