"""The answers come from ONNX's reference evaluator and its own node tests."""

import gzip
import warnings
from fractions import Fraction

import jax
import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import jfuzz
from jfuzz import domains
from jfuzz._cli import main
from jfuzz._frontends.onnx.calls import OPERATORS
from jfuzz._frontends.onnx.network import Network
from jfuzz._frontends.onnx.reading import require_supported
from jfuzz._verify.vnnlib.parsing import parse

RNG = np.random.default_rng(0)


def saved(folder, graph, opset=17, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}]> g {graph}')
    arrays = {name: np.float32(RNG.normal(size=shape)) for name, shape in weights.items()}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(a, n) for n, a in arrays.items())
    onnx.save(model, folder / "model.onnx")
    return folder / "model.onnx"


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
    (expected,) = ReferenceEvaluator(str(path)).run(None, {"x": x})
    fn, params = jfuzz.load_onnx(path)
    np.testing.assert_allclose(jax.jit(fn)(params, x), expected, atol=1e-4)
    np.testing.assert_allclose(jax.jit(fn)(params, x[2]), expected[2], atol=1e-4)
    with pytest.raises(jfuzz.InputError, match="has shape"):
        fn(params, x[..., :5])


def test_several_inputs_and_outputs_and_a_computed_shape(tmp_path):
    path = saved(tmp_path, ATTENTION, table=(9, 4), gain=(4,))
    x = {"ids": RNG.integers(0, 9, (2, 3)), "mask": np.float32(RNG.normal(size=(2, 3)))}
    fn, params = jfuzz.load_onnx(path)
    for got, expected in zip(jax.jit(fn)(params, x), ReferenceEvaluator(str(path)).run(None, x)):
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


def as_arrays(values):
    return [onnx.numpy_helper.to_array(a) if isinstance(a, onnx.TensorProto) else a for a in values]


# Its expected output differs from onnxruntime's, with which jfuzz agrees.
DISPUTED = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"


@pytest.mark.slow
def test_onnxs_own_node_tests():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        cases = [
            c for c in collect_testcases(None) if "expanded" not in c.name and c.name != DISPUTED
        ]
    passed = set()
    for case in cases:
        graph, (inputs, outputs) = case.model.graph, map(as_arrays, case.data_sets[0])
        if not all(
            getattr(a, "dtype", np.dtype(object)).kind in "fiub" for a in (*inputs, *outputs)
        ):
            continue
        name, given = graph.node[0].op_type, dict(zip((port.name for port in graph.input), inputs))
        for port, a in [*given.items()][1:]:  # As in real models, shapes and axes are constants.
            if name in ("Resize", "Upsample", "Dropout", "CumSum") or a.dtype == np.int64:
                graph.initializer.append(
                    onnx.numpy_helper.from_array(np.asarray(given.pop(port)), port)
                )
        if name == "Not":  # Its tests have opset 1, since it never changed.
            case.model.opset_import[0].version = 8
        try:
            require_supported(case.model, case.name)
            with jax.enable_x64(True):
                network = Network(case.model, case.name, case.name)
                results = jax.tree.leaves(jax.jit(network)(network.params, given))
        except jfuzz.InputError:
            continue
        for got, expected in zip(results, outputs, strict=True):
            assert (got.shape, got.dtype) == (expected.shape, expected.dtype), case.name
            np.testing.assert_allclose(got, expected, rtol=2e-3, atol=1e-5, err_msg=case.name)
        passed.add(name)
    assert passed >= OPERATORS.keys()


DECLARED = "(declare-const X_0 Real) (declare-const X_1 Real) (declare-const Y_0 Real) ; (\n"
BOX = "(assert (>= X_0 0)) (assert (<= X_0 1)) (assert (>= X_1 0.1)) (assert (<= X_1 0.1))"


def test_disjunctions_mean_what_they_say():
    inputs = "(or (and (>= X_0 -2) (<= X_0 (- 1))) (and (>= X_0 1e0) (<= X_0 2) (< Y_0 X_0)))"
    outputs = "(or (and (>= Y_0 1.5)) (<= Y_0 -.5))"
    claim = parse(f"{DECLARED}(assert {inputs}) (assert (= X_1 0)) (assert {outputs})")
    for x, y in ((Fraction(a, 2), Fraction(b, 4)) for a in range(-6, 7) for b in range(-9, 10)):
        expected = (-2 <= x <= -1 or (1 <= x <= 2 and y < x)) and (y >= 1.5 or y <= -0.5)
        values = {"X": [x, 0], "Y": [y]}
        inside = [case for case in claim.cases if case.low[0] <= x <= case.high[0]]
        meets = (all(a.holds(values) for a in atoms) for c in inside for atoms in c.conditions)
        assert any(meets) == expected


@pytest.mark.parametrize(
    "text, said",
    [
        ("", "must declare"),
        (f"{DECLARED}{BOX} (assert (>= Y_1 0))", "line 2, Y_1 is neither"),
        (f"{DECLARED}{BOX} (assert (>= Y_0 nan))", "nan is neither"),
        (f"{DECLARED}{BOX} (assert (not (>= Y_0 0)))", "a formula must be"),
        (f"{DECLARED}{BOX} (assert (>= Y_0 0)", "never ends"),
        (f"{DECLARED}{BOX})", "outside any statement"),
        (f"{DECLARED}(assert (>= X_0 0))", "X_0 needs a lower and an upper"),
        (f"{DECLARED}{BOX} (assert (>= X_0 2))", "claims nothing"),
        ("(" * 100_000, "nested"),
        (DECLARED + BOX + "(assert (or (>= Y_0 0) (>= Y_0 1)))" * 40, "more than 100,000 cases"),
    ],
    ids=lambda text: text[-20:],
)
def test_a_malformed_property_is_refused(text, said):
    with pytest.raises(jfuzz.InputError, match=said):
        parse(text)


@pytest.mark.parametrize("bound, verdict", [("1.05", "sat"), ("1.15", "unsat")])
def test_a_property_is_decided_in_the_shell(bound, verdict, tmp_path, capsys):
    graph = "(float[1, 2] x) => (float[1] y) <float[2] w = {1, 1}> { y = MatMul(x, w) }"
    claim = tmp_path / "claim.vnnlib.gz"
    claim.write_bytes(gzip.compress(f"{DECLARED}{BOX} (assert (>= Y_0 {bound}))".encode()))
    assert main(["verify", str(saved(tmp_path, graph)), str(claim)]) == (verdict == "sat")
    first, *pairs = capsys.readouterr().out.splitlines()
    assert first == verdict
    if verdict == "sat":
        a, b, y = (float(pair.split()[1].strip(")")) for pair in pairs)
        assert 0.95 <= a <= 1 and b == 0.1 and y == pytest.approx(a + b)
