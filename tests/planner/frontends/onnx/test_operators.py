"""Each operator against onnxruntime, in every opset that changed its meaning."""

import re

import numpy as np
import pytest

import shardwright
from spmd_runtime.reference import evaluate
from tests.planner.frontends.onnx.running import assert_as_onnxruntime, random_inputs, saved

INPUTS = {
    "x": "float[2,3,4]",
    "z": "float[3,4]",
    "v": "float[4]",
    "u": "float[4]",
    "two": "float[2]",
    "i": "int64[2,3]",
    "j": "int64[2,3]",
    "picks": "int64[2,2,3]",
    "rows": "int64[2,3,1]",
    "seen": "bool[3,3]",
    "image": "float[2,4,7,6]",
    "kernel": "float[4,2,3,2]",
    "blocks": "float[1,8,2,4]",
    "table": "float[3,4,3]",
    "q": "float[2,4,3,4]",
    "k": "float[2,2,3,4]",
    "turn": "float[2,3,1]",
}
UNARY = "Abs Ceil Cos Erf Exp Floor HardSwish Log Mish Neg Reciprocal Relu Round Sigmoid Sign Sin Softplus Sqrt Tanh"
UNARY += " Identity LeakyRelu Elu Selu HardSigmoid Softsign Dropout Transpose Flatten Softmax LogSoftmax Trilu"
REDUCTIONS = ["Sum", "Mean", "Max", "Min", "L1", "L2", "SumSquare", "LogSumExp"]
COMPARISONS = ["Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"]
RESIZE = 'y = Resize<mode="{}", coordinate_transformation_mode="{}", nearest_mode="{}">(image, "", "", [2,4,10,4])'
CASES = [
    *((18, f"y = {op}(x)") for op in UNARY.split()),
    *((18, f"y = {op}(x, z)") for op in ["Add", "Sub", "Mul", "Div", "PRelu", "Mod<fmod=1>"]),
    *((18, f"y = {op}(x, z, v)") for op in ["Max", "Min", "Sum", "Mean"]),
    *((18, f"c = {op}(i, j) y = Cast<to=1>(c)") for op in [*COMPARISONS, "Div", "Mod", "Mod<fmod=1>"]),
    *((18, f"t = Transpose(seen) n = Not(t) c = {op}(seen, n) y = Cast<to=1>(c)") for op in ["And", "Or", "Xor"]),
    *((11, f"y = Reduce{op}<axes=[0,-1]>(x)") for op in REDUCTIONS),
    *((18, f"y = Reduce{op}<keepdims=0>(x, [1])") for op in REDUCTIONS),
    (18, "y = ReduceSum(x)"),
    (18, "y = ReduceSum<noop_with_empty_axes=1>(x)"),
    (18, "c = ReduceMean(i, [1]) y = Cast<to=1>(c)"),
    (18, "s = Shape<start=1>(x) n = ReduceProd(s) m = Concat<axis=0>([-1], n) y = Reshape(x, m)"),
    (18, "n = Size(x) f = CastLike(n, x) y = Div(x, f)"),
    (18, "s = Shape(x) n = Gather(s, {-1}) r = Range(n, {-4}, {-2}) f = Cast<to=1>(r) y = Mul(x, f)"),
    (18, "s = Shape(z) y = ConstantOfShape<value=float[1]{2.5}>(s)"),
    (18, "y = Pow(x, {3})"),
    (11, "y = Softmax(x)"),
    (11, "y = LogSoftmax<axis=-2>(x)"),
    (13, "y = Softmax<axis=1>(x)"),
    (20, 'y = Gelu<approximate="tanh">(x)'),
    (24, "y = Swish<alpha=2.0>(x)"),
    (10, "y = Clip<min=-0.5>(x)"),
    (13, 'y = Clip(x, "", {0.5})'),
    (13, "y = Clip(x, {-0.25}, {0.5})"),
    (18, "y = Reshape(x, [0,-1,2])"),
    (11, "a = Unsqueeze<axes=[-1,0]>(x) y = Squeeze<axes=[0]>(a)"),
    (13, "a = Unsqueeze(x, [3,1]) y = Squeeze(a)"),
    (13, "y = Flatten<axis=-1>(x)"),
    (13, "y = Expand(x, [2,1,1,4])"),
    (13, "y = Tile(x, [2,1,3])"),
    (11, "a, y = Split<axis=-1, split=[1,3]>(x)"),
    (18, "a, y = Split<axis=1, num_outputs=2>(x)"),
    (18, "s = SplitToSequence<axis=2>(x, {3}) y = SequenceAt(s, {-1})"),
    (18, "s = SplitToSequence<axis=1, keepdims=0>(x) y = SequenceAt(s, {1})"),
    (9, "y = Slice<starts=[1,-3], ends=[9,-1], axes=[1,2]>(x)"),
    (13, "y = Slice(x, [-1,0], [-9223372036854775807,9223372036854775807], [1,-1], [-1,2])"),
    (13, "y = Slice(x, [-9], [-9], [2], [-1])"),
    (10, "y = Pad<pads=[0,1,2,0,0,1], value=1.5>(x)"),
    (18, "y = Pad(x, [-1,2], {2.0}, [-1])"),
    *((19, f'y = Pad<mode="{mode}">(x, [0,1,2,0,2,0])') for mode in ["reflect", "edge", "wrap"]),
    (14, "y = Trilu<upper=0>(x, {-1})"),
    *((13, f'y = DepthToSpace<blocksize=2, mode="{mode}">(blocks)') for mode in ["DCR", "CRD"]),
    (13, "y = SpaceToDepth<blocksize=2>(blocks)"),
    (13, "y = Gather<axis=-2>(x, i)"),
    (13, "y = Gather<axis=2>(x, [-1,0,2])"),
    (13, "y = GatherElements<axis=2>(x, picks)"),
    (13, "y = GatherND(table, picks)"),
    (13, "y = GatherND<batch_dims=2>(x, rows)"),
    (9, "y, a = TopK<k=2>(x)"),
    (13, "a, c = TopK<axis=1, largest=0>(x, [2]) y = Cast<to=1>(c)"),
    (13, "c = ArgMin<axis=1>(x) y = Cast<to=1>(c)"),
    (14, "y = CumSum(x, {1})"),
    (17, "y = LayerNormalization<axis=1>(x, z, z)"),
    (23, "y = RMSNormalization(x, v)"),
    *((opset, "a = Abs(v) y = BatchNormalization(image, v, u, u, a)") for opset in (7, 9, 15)),
    (13, "y = InstanceNormalization(image, v, u)"),
    (18, "y = GroupNormalization<num_groups=2>(image, two, two)"),
    (21, "y = GroupNormalization<num_groups=2>(image, v, u)"),
    (13, "y = Gemm<alpha=0.5, beta=2.0, transA=1>(z, z, v)"),
    (13, 'y = Einsum<equation="ij,kj->ik">(z, z)'),
    (13, 'y = Einsum<equation="...j,...j->...">(z, z)'),
    (13, 'y = Einsum<equation="ij, ik">(z, z)'),
    (13, "y = MatMul(x, v)"),
    *((18, f"y = {op}(x)") for op in ["Asinh", "Atan", "Cosh", "Sinh"]),
    (18, "s = Sign(image) a, b = TopK<axis=2>(s, [5]) y = Cast<to=1>(b)"),
    (18, "at = Reshape([2,1,0,-1], [2,2]) y = ScatterND(z, at, two)"),
    (18, 'at = Reshape([2,1,2,1], [2,2]) y = ScatterND<reduction="add">(z, at, two)'),
    (18, "y = ScatterElements(v, [-1,1], two)"),
    (18, 'y = ScatterElements<reduction="max">(v, [1,1], two)'),
    (23, "y = Attention<is_causal=1>(q, k, k)"),
    (23, "y = Attention<q_num_heads=2, kv_num_heads=2, scale=0.3>(x, x, x, seen)"),
    (23, "y = RotaryEmbedding<rotary_embedding_dim=2>(q, turn, turn)"),
    (13, "y = Conv<group=2, pads=[2,0,1,1], strides=[2,1], dilations=[1,2]>(image, kernel, v)"),
    *(
        (13, f'y = Conv<group=2, auto_pad="{pad}", strides=[2,1]>(image, kernel)')
        for pad in ["SAME_UPPER", "SAME_LOWER"]
    ),
    (13, "y = ConvTranspose<group=2, pads=[1,0,0,1], strides=[2,2], output_padding=[1,0]>(image, kernel, v)"),
    (13, 'y = ConvTranspose<auto_pad="SAME_LOWER", strides=[2,1]>(image, kernel)'),
    (13, "y = MaxPool<kernel_shape=[2,3], strides=[2,2], ceil_mode=1, dilations=[2,1]>(image)"),
    (22, "y = MaxPool<kernel_shape=[2,2], strides=[2,2], pads=[1,1,1,1], ceil_mode=1>(image)"),
    (13, "y = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>(image)"),
    (19, "y = AveragePool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1], ceil_mode=1, count_include_pad=1>(image)"),
    *((13, f"y = Global{kind}Pool(image)") for kind in ["Average", "Max"]),
    (9, "y = Upsample(image, [1.0,1.0,2.0,3.0])"),
    (10, 'y = Resize<mode="linear">(image, [1.0,1.0,2.0,1.5])'),
    (13, 'y = Resize(image, "", [1.0,1.0,2.0,0.5])'),
    *((13, RESIZE.format("nearest", "asymmetric", rounding)) for rounding in ["floor", "ceil", "round_prefer_ceil"]),
    *((13, RESIZE.format("linear", each, "floor")) for each in ["half_pixel", "align_corners", "pytorch_half_pixel"]),
]


def model_of(folder, opset, body):
    """In a call, `[1,2]` is a constant vector and `{1}` a constant scalar."""
    constants = []

    def named(found):
        array = np.array(found[1].split(","), np.float32 if "." in found[1] else np.int64)
        constants.append((f"constant{len(constants)}", array if found[0][0] == "[" else array.reshape(())))
        return constants[-1][0]

    body = re.sub(r"\([^()]*\)", lambda call: re.sub(r"[\[{]([-\d.,]+)[\]}]", named, call[0]), body)
    words = set(re.findall(r"\w+", " ".join(re.findall(r"\(.*?\)", body))))
    inputs = ", ".join(f"{kind} {name}" for name, kind in INPUTS.items() if name in words)
    return saved(folder, f"g ({inputs}) => (float[] y) {{ {body} }}", opset, constants)


@pytest.mark.parametrize(("opset", "body"), CASES)
def test_an_operator_gives_onnxruntimes_values(tmp_path, opset, body):
    path = model_of(tmp_path, opset, body)
    graph = shardwright.load_onnx(path)
    inputs = random_inputs(graph)
    assert_as_onnxruntime(path, evaluate(graph, {**shardwright.load_onnx_weights(path), **inputs}, False), inputs)


@pytest.mark.parametrize(
    ("opset", "body", "words"),
    [
        (
            18,
            "a = NonZero(x) b = NonZero(x) y = local.Fused(a, b)",
            r"not supported: NonZero \(x2\), local.Fused \(x1\)",
        ),
        (18, "y = CumSum<reverse=1>(x, {1})", r"y \(CumSum\): the attribute reverse = 1 is not supported"),
        (15, "y, a, b = BatchNormalization<training_mode=1>(image, v, v, v, v)", "training_mode = 1 is not supported"),
        (9, "y, a, b = BatchNormalization(image, v, v, v, v)", "training mode is not supported"),
        (18, "a, b = MaxPool<kernel_shape=[2,2]>(image) y = Cast<to=1>(b)", "'b' is .* an optional result"),
        (18, "s = Reshape(i, [-1]) y = Reshape(x, s)", "depends on the inputs' values"),
        (18, "y = Reshape(x, [5,5])", "24 elements do not fill"),
        (18, "y = Gather<axis=7>(x, i)", r"y \(Gather\): it is malformed"),
        (18, "y = Cast<to=14>(x)", "the element type complex64 is not supported"),
        (18, "y = Gelu(x)", "opset 18 has no such op"),
        (6, "y = Relu(x)", "The model has opset 6"),
    ],
)
def test_what_cannot_be_translated_is_refused_by_name(tmp_path, opset, body, words):
    with pytest.raises(shardwright.CaptureError, match=words):
        shardwright.load_onnx(model_of(tmp_path, opset, body))
