"""The answers come from onnxruntime, or from arithmetic that is done here."""

import gzip
import time

import jax
import numpy as np
import onnx
import onnxruntime
import pytest

import jfuzz
from jfuzz import domains
from jfuzz._cli import main

RNG = np.random.default_rng(0)


def saved(folder, graph, opset=17, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}]> g {graph}')
    arrays = {name: np.float32(RNG.normal(size=shape)) for name, shape in weights.items()}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(a, n) for n, a in arrays.items())
    onnx.save(model, folder / "model.onnx")
    return folder / "model.onnx"


def in_onnxruntime(path, **inputs):
    return onnxruntime.InferenceSession(path).run(None, inputs)


CNN = """(float[N, 2, 7, 7] x) => (float[N, 3] y) {
    c = Conv<pads = [1, 1, 1, 1], strides = [2, 1]>(x, k, b)
    r = Relu(c)
    p = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(r)
    f = Flatten(p)
    y = Gemm<transB = 1>(f, w, b)
}"""
ATTENTION = """(int64[N, T] ids, float[N, T] mask) => (float[N, T, 4] y, float[N, T, T] p)
    <int64[1] one = {1}, int64[1] rest = {-1}, int64[1] zero = {0}> {
    h = Gather(table, ids)
    n = LayerNormalization(h, gain)
    t = Transpose<perm = [0, 2, 1]>(n)
    s = MatMul(n, t)
    shape = Shape(ids)
    rows = Slice(shape, zero, one)
    wanted = Concat<axis = 0>(rows, one, rest)
    m = Reshape(mask, wanted)
    masked = Add(s, m)
    p = Softmax(masked)
    y = MatMul(p, h)
}"""


@pytest.mark.parametrize("opset", [9, 17])
def test_a_cnn_with_any_batch_or_none(opset, tmp_path):
    path = saved(tmp_path, CNN, opset, k=(3, 2, 3, 3), b=(3,), w=(3, 18))
    x = np.float32(RNG.normal(size=(5, 2, 7, 7)))
    (expected,) = in_onnxruntime(path, x=x)
    fn, params = jfuzz.load_onnx(path)
    np.testing.assert_allclose(jax.jit(fn)(params, x), expected, atol=1e-4)
    np.testing.assert_allclose(jax.jit(fn)(params, x[2]), expected[2], atol=1e-4)
    with pytest.raises(jfuzz.InputError, match="has shape"):
        fn(params, x[..., :5])


def test_several_inputs_and_outputs_and_a_computed_shape(tmp_path):
    path = saved(tmp_path, ATTENTION, table=(9, 4), gain=(4,))
    x = {"ids": RNG.integers(0, 9, (2, 3)), "mask": np.float32(RNG.normal(size=(2, 3)))}
    fn, params = jfuzz.load_onnx(path)
    for got, expected in zip(jax.jit(fn)(params, x), in_onnxruntime(path, **x)):
        np.testing.assert_allclose(got, expected, atol=1e-5)


ROOTS = "(float[1, 2] x) => (float[1, 2] y) { a = Add(x, x)\n [root] y = Sqrt(a) }"


def test_a_site_names_its_node(tmp_path):
    fn, params = jfuzz.load_onnx(path := saved(tmp_path, ROOTS))
    options = {"params": params, "domain": domains.box(-1, 1), "max_findings": 1}
    site = jfuzz.run(fn, np.ones((3, 2)), batched=True, **options).findings[0].site
    assert (site.file, site.line, site.module_path) == (str(path), 2, "root")
    assert site.source == "y = Sqrt(a) # root"


def test_the_shell_takes_a_model(tmp_path, capsys):
    np.save(tmp_path / "x.npy", np.float32([1, -1]))
    assert main(["explain", str(saved(tmp_path, ROOTS)), "--input", str(tmp_path / "x.npy")]) == 1
    assert "y = Sqrt(a)" in capsys.readouterr().out


def test_what_cannot_be_used_is_refused_when_it_is_loaded(tmp_path):
    whole = saved(tmp_path, CNN, k=(3, 2, 3, 3), b=(3,), w=(3, 18)).read_bytes()
    files = {"cut.onnx": whole[:99], "empty.onnx": b"", "cut.onnx.gz": gzip.compress(whole)[:99]}
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    for name in (*files, "missing.onnx"):
        with pytest.raises(jfuzz.InputError, match=name):
            jfuzz.load_onnx(tmp_path / name)
    for graph, said in [
        ("{ y = NonZero(x) }", "uses NonZero"),
        ("{ y = Relu(z) }", "'z' before anything makes it"),
    ]:
        with pytest.raises(jfuzz.InputError, match=said):
            jfuzz.load_onnx(saved(tmp_path, f"(float[1] x) => (float[1] y) {graph}"))


def test_external_data_must_lie_beside_the_model(tmp_path):
    (folder := tmp_path / "inner").mkdir()
    model = onnx.load(
        path := saved(folder, "(float[2] x) => (float[2] y) { y = Add(x, b) }", b=(2,))
    )
    expected = onnx.numpy_helper.to_array(model.graph.initializer[0])
    onnx.save(model, path, save_as_external_data=True, location="b.bin", size_threshold=0)
    assert (jfuzz.load_onnx(path)[1]["b"] == expected).all()
    (folder / "b.bin").rename(tmp_path / "b.bin")
    model = onnx.load(path, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = "../b.bin"
    path.write_bytes(model.SerializeToString())
    with pytest.raises(jfuzz.InputError, match="must lie beside it"):
        jfuzz.load_onnx(path)


def test_data_may_be_linked_only_into_the_models_own_folder(tmp_path):
    """A hub's cache links both files into one folder of blobs."""
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshot"
    blobs.mkdir(), snapshot.mkdir()
    path = saved(blobs, "(float[2] x) => (float[2] y) { y = Add(x, b) }", b=(2,))
    expected = onnx.numpy_helper.to_array((model := onnx.load(path)).graph.initializer[0])
    onnx.save(model, path, save_as_external_data=True, location="b.bin", size_threshold=0)
    (snapshot / "b.bin").symlink_to((blobs / "b.bin").rename(blobs / "3f2a"))
    (snapshot / "linked.onnx").symlink_to(path)
    (snapshot / "copied.onnx").write_bytes(path.read_bytes())
    assert (jfuzz.load_onnx(snapshot / "linked.onnx")[1]["b"] == expected).all()
    with pytest.raises(jfuzz.InputError, match="must lie beside it"):
        jfuzz.load_onnx(snapshot / "copied.onnx")


EXPORTS = {
    "a flatten by shape": (11, """<int64 zero = {0}, int64[1] rest = {-1}> {
        s = Shape(x)  n = Gather(s, zero)  u = Unsqueeze<axes=[0]>(n)
        t = Concat<axis=0>(u, rest)  y = Reshape(x, t) }"""),
    "an old softmax of a constant": (11, """{
        c = Constant<value = float[1,2,2] {0, 1, 2, 3}>()  s = Softmax(c)  y = Add(x, s) }"""),
    "scales from weights": (13, """<float[1] a = {1}, float[2] b = {1, 2}> {
        s = Concat<axis=0>(a, b)  y = Resize(x, , s) }"""),
    "a half average": (13, """<float big = {8192}> {
        b = Mul(x, big)  h = Cast<to=10>(b)  p = AveragePool<kernel_shape=[2]>(h)
        y = Cast<to=1>(p) }"""),
    "doubles among the constants": (13, """<double a = {100000001}, double b = {100000000}> {
        d = Sub(a, b)  f = Cast<to=1>(d)  y = Mul(x, f) }"""),
    "positions from a mask": (13, """<float low = {2}, int64 one = {1}> {
        m = Greater(x, low)  i = Cast<to=7>(m)  c = CumSum(i, one)  p = Add(c, one)
        y = Cast<to=1>(p) }"""),
    "a branch on a shape": (13, """<int64 four = {4}> { n = Size(x)  c = Equal(n, four)
        y = If<then_branch = a () => (float[] t) { t = Neg(x) },
               else_branch = b () => (float[] e) { e = Exp(x) }>(c) }"""),
    "an operator made of others": (23, "<float[2] g = {2, 3}> { y = RMSNormalization(x, g) }"),
    "quantization by channel": (13, """<float[2] s = {0.4, 0.02}, int8[2] z = {1, -3}> {
        q = QuantizeLinear(x, s, z)  y = DequantizeLinear(q, s, z) }"""),
    "dynamic quantization": (13, """<int8[2,1] q = {100, -7}, int8 z = {3}> {
        a, s, zero = DynamicQuantizeLinear(x)  p = MatMulInteger(a, q, zero, z)
        f = Cast<to=1>(p)  y = Mul(f, s) }"""),
}  # fmt: skip


@pytest.mark.parametrize("name", EXPORTS)
def test_what_exporters_write_gives_what_onnxruntime_gives(name, tmp_path):
    (opset, body), x = EXPORTS[name], np.float32([[[1, 3], [4, 5]]])
    path = saved(tmp_path, f"(float[1,2,2] x) => (float[] y) {body}", opset)
    fn, params = jfuzz.load_onnx(path)
    np.testing.assert_allclose(jax.jit(fn)(params, x), in_onnxruntime(path, x=x)[0], rtol=1e-6)


@pytest.mark.parametrize(
    "layer, gates",
    [
        ("y, h, c = LSTM<{}, clip=0.9>(x, w, r, b, n, first, first, p)", 4),
        ("y, h = GRU<{}, linear_before_reset=1>(x, w, r, b, n, first)", 3),
        ("y, h = GRU<{}>(x, w, r, b, n, first)", 3),
    ],
)
def test_recurrent_layers_in_both_directions_on_rows_of_different_lengths(layer, gates, tmp_path):
    layer = layer.format('hidden_size=2, direction="bidirectional"')
    graph = f"(float[4,2,3] x) => (float[] y, float[] h) <int32[2] n = {{4, 2}}> {{ {layer} }}"
    shapes = {"w": (2, 2 * gates, 3), "r": (2, 2 * gates, 2), "b": (2, 4 * gates)}
    path = saved(tmp_path, graph, **shapes, first=(2, 2, 2), p=(2, 6))
    (fn, params), x = jfuzz.load_onnx(path), np.float32(RNG.normal(size=(4, 2, 3)))
    for got, expected in zip(jax.jit(fn)(params, x), in_onnxruntime(path, x=x), strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-5)


@pytest.mark.parametrize(
    "graph, x",
    [
        ("(double[1] x) => (double[1] y) { y = Exp(x) }", np.float64([100])),
        ("(float[1] x) => (double[1] y) { d = Cast<to=11>(x)  y = Exp(d) }", np.float32([100])),
        ("(float[1] x) => (int64[1] y) { y = Cast<to=7>(x) }", np.float32([3e9])),
        ("(int64[1] x) => (int64[1] y) { y = Add(x, x) }", np.int64([2e9])),
        ("(int32[1] x) => (int64[1] y) { w = Cast<to=7>(x)  y = Mul(w, w) }", np.int32([1e5])),
        ("(uint32[1] x) => (int64[1] y) { y = Cast<to=7>(x) }", np.uint32([3e9])),
        ("(int64[1] x) => (bool[1] y) <int64 c = {4294967296}> { y = Less(x, c) }", np.int64([1])),
        ("(int64[1] x) => (int64[1] y) { y = Abs(x) }", np.int64([2**40])),
    ],
)
def test_types_of_64_bits_keep_their_meaning_or_are_refused(graph, x, tmp_path):
    path = saved(tmp_path, graph)
    with pytest.raises(jfuzz.InputError, match="JAX_ENABLE_X64"):
        fn, params = jfuzz.load_onnx(path)
        fn(params, x)
    with jax.enable_x64(True):
        fn, params = jfuzz.load_onnx(path)
        np.testing.assert_allclose(fn(params, x), in_onnxruntime(path, x=x)[0], rtol=1e-12)


@pytest.mark.parametrize(
    "body",
    [
        "<int64[2] s = {1000000, 1000000}> { y = Expand(x, s) }",
        "<int64[2] s = {100000, 10000}> { c = ConstantOfShape(s)  y = Add(x, c) }",
        "<int64[4] p = {0, 0, 0, 9000000000}, float c = {1}> { a = Expand(c, o)  y = Pad(a, p) }",
        "<float[2] s = {1, 1e10}> { y = Resize(x, , s) }",
        "<float a = {0}, float b = {1e12}, float c = {1}> { y = Range(a, b, c) }",
        """<int64[2] s = {100000, 1}> { a = ConstantOfShape(s)  b = Transpose(a)
        y = PRelu(a, b) }""",
    ],
)
def test_a_shape_that_cannot_fit_is_refused_before_it_is_made(body, tmp_path):
    body = body.replace("<", "<int64[2] o = {1, 1}, ", 1)
    fn, params = jfuzz.load_onnx(saved(tmp_path, f"(float[1,1] x) => (float[] y) {body}"))
    with pytest.raises(jfuzz.InputError, match="over .* elements"):
        fn(params, np.ones((1, 1), np.float32))


SUM = "(float[1, 2] x) => (float[1] y) <float[2] w = {1, 1}> { y = MatMul(x, w) }"
DECLARED = "(declare-const X_0 Real) (declare-const X_1 Real) (declare-const Y_0 Real) ; (\n"
BOX = "(assert (>= X_0 0)) (assert (<= X_0 1)) (assert (>= X_1 0.1)) (assert (<= X_1 0.1))"


@pytest.fixture
def decided(tmp_path, capsys):
    """The exit code and the printed lines of `jfuzz verify`, or its error."""

    def decide(text, graph=SUM, opset=17, timeout=60):
        (claim := tmp_path / "claim.vnnlib.gz").write_bytes(gzip.compress(text.encode()))
        model = saved(tmp_path, graph, opset)
        code = main(["verify", str(model), str(claim), "--timeout", str(timeout)])
        printed = capsys.readouterr()
        return code, printed.out.splitlines() or printed.err

    return decide


TEN = "(or " + " ".join(f"(>= Y_0 {n})" for n in range(10)) + ")"


@pytest.mark.parametrize(
    "text, said",
    [
        ("", "must declare"),
        (f"{DECLARED}{BOX} (assert (>= Y_1 0))", "line 2, Y_1 is neither"),
        (f"{DECLARED}{BOX} (assert (>= Y_0 nan))", "nan is neither"),
        (f"{DECLARED}{BOX} (assert (not (>= Y_0 0)))", "a formula must be"),
        (f"{DECLARED}{BOX} (assert (>= (* X_0 Y_0) 0))", "not linear"),
        (f"{DECLARED}{BOX} (assert (>= (/ Y_0 0) 0))", "not 0"),
        (f"{DECLARED}{BOX} (assert (>= Y_0 (* {'1e999 ' * 999})))", "too many digits"),
        (f"{DECLARED}{BOX} (assert (>= Y_0 0)", "never ends"),
        (f"{DECLARED}{BOX})", "outside any statement"),
        (f"{DECLARED}(assert (>= X_0 0))", "X_0 needs a lower and an upper"),
        (f"{DECLARED}{BOX} (assert (>= X_0 2))", "claims nothing"),
        ("(vnnlib-version <2.0>)", "VNN-LIB 2"),
        ("(" * 100_000, "nested"),
        (DECLARED + BOX + "(assert (or (>= Y_0 0) (>= Y_0 1)))" * 40, "more than 100,000 cases"),
        (f"{DECLARED}{BOX} (assert (or {f'(and {TEN * 5})' * 100}))", "more than 100,000 cases"),
    ],
    ids=lambda text: text[-20:],
)
def test_a_malformed_property_is_refused(text, said, decided):
    code, error = decided(text)
    assert code == 2 and said in error


SLOW = pytest.mark.slow
APART = "(assert (or (<= X_0 0.2) (and (>= X_0 0.8) (< Y_0 1))))"


@pytest.mark.parametrize(
    "unsafe, least, most",
    [
        ("(assert (>= Y_0 1.05))", 0.95, 1),
        ("(assert (>= Y_0 1.15))", None, None),
        ("(assert (>= (- (* 0.3 Y_0) (/ X_0 10) (- 1)) 1.22))", 0.95, 1),
        ("(assert (>= (- (* 0.3 Y_0) (/ X_0 10) (- 1)) 1.24))", None, None),
        ("(assert (>= (* -4 X_0) -1)) (assert (<= 0.3 Y_0 2))", 0.2, 0.25),
        pytest.param(f"{APART} (assert (or (>= Y_0 0.5) (<= Y_0 -.5)))", 0.8, 0.9, marks=SLOW),
        pytest.param(f"{APART} (assert (or (>= Y_0 1.05) (<= Y_0 -.5)))", None, None, marks=SLOW),
    ],
)
def test_a_property_is_decided_in_the_shell(unsafe, least, most, decided):
    """The output is X_0 + 0.1, and the unsafe X_0 lie between `least` and `most`."""
    code, (verdict, *pairs) = decided(f"{DECLARED}{BOX} {unsafe}")
    assert (code, verdict) == ((0, "unsat") if least is None else (1, "sat"))
    if least is not None:
        a, b, y = (float(pair.split()[1].strip(")")) for pair in pairs)
        assert least - 1e-6 <= a <= most and b == 0.1 and y == pytest.approx(a + b)


@pytest.mark.parametrize(
    "graph, opset",
    [
        (
            """(double[1, 2] x) => (double[1] y) <double[2] a = {100000001, 0},
            double[2] b = {100000000, 0}> { w = Sub(a, b)  y = MatMul(x, w) }""",
            17,
        ),
        (
            """(float[1, 2] x) => (float[1] y) <float[2] one = {1, 1}, float[2] zero = {0, 0}> {
            n = BatchNormalization(x, one, zero, zero, one)  y = MatMul(n, one) }""",
            9,
        ),
    ],
)
def test_a_counterexample_is_judged_as_onnxruntime_runs_the_model(graph, opset, decided):
    assert decided(f"{DECLARED}{BOX} (assert (>= Y_0 0.96))", graph, opset)[1][0] == "sat"


def test_timeout_is_said_when_the_time_is_up_and_only_then(decided):
    boxes = "".join(f"(<= {n / 1000} X_0 {n / 1000})" for n in range(1000))
    for long in (f"(assert (or {boxes}))", "(assert (>= Y_0 1))" * 1_000_000):
        began = time.monotonic()
        assert decided(f"{DECLARED}{BOX} {long} (assert (>= Y_0 2))", timeout=1) == (4, ["timeout"])
        assert 1 <= time.monotonic() - began < 15
