import base64
import html.parser
import json
import subprocess
import sys

import handmade
import jax
import jax.numpy as jnp
import matplotlib
import numpy as np
import pytest
from matplotlib import pyplot

import jfuzz
from jfuzz._core import values
from jfuzz._core.types import Curve, Operation, Readings, Site
from jfuzz._results.recipe import Recipe
from jfuzz._results.result import Approach, Lineage

matplotlib.use("agg")
MARKUP = r"""<img src=x>&amp;</div>$\nope{$"""


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")


class Page(html.parser.HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def marked_up():
    site = Site(MARKUP, MARKUP, 1, MARKUP, source=MARKUP, remedy=MARKUP)
    x, seed = ({MARKUP: jnp.full(2, v), MARKUP + "2": jnp.array(v)} for v in (1.0, 2.0))
    return handmade.result(
        handmade.finding(x, seed, site=site, objective=MARKUP),
        function=MARKUP,
        warnings=[MARKUP],
        approaches=(Approach(MARKUP, None, np.array([1, 9]), np.array([2.0, 0.0])),),
    )


def test_the_printed_report():
    assert str(handmade.full_result()).splitlines() == [
        "1 finding in loss after 20,480 executions",
        "",
        "1. non_finite: exp at model.py:12, in head/softmax, iteration 3",
        "   line    e = jnp.exp(logits)",
        "   cause   exp(88.9) = inf, then div(inf, inf) = nan on line 13",
        "   input   seed 1 with 1 of 3 elements changed (shrunk from 3)",
        "           x[1] = 88.9, was 2",
        "   output  y = nan",
        "   advice  Subtract the maximum first, or use jax.nn.softmax. (Not checked.)",
        "",
        "searched  box(-100, 100) from 4 seeds, for non_finite, with guided",
        "          1.2 s searching, 3.5 s compiling; stopped at max_executions",
        "warning   mixed_scales: The features differ in scale. Use per_element=True.",
    ]


def test_no_finding_says_what_was_searched_how_close_and_that_it_is_no_proof():
    report = str(handmade.result(approaches=handmade.full_result().approaches))
    for part in (
        "No finding in loss after 20,480 executions",
        "box(-100, 100) from 4 seeds",
        "log reaches 0 at model.py:14: margin 0.25, down from 8",
        "no proof",
    ):
        assert part in report


def test_large_results_stay_short():
    x = {f"leaf{i}": jnp.arange(1000.0) * i for i in range(20)}
    output = {"fine": x, "loss": jnp.ones(50).at[7].set(jnp.inf)}
    finding = handmade.finding(x, jax.tree.map(jnp.zeros_like, x), output=output)
    assert "18,981 of 20,000 elements changed" in str(finding)
    assert "x['leaf19'][999] = 18981, was 0" in str(finding)
    assert "y['loss'] is float32[50] with 1 inf, first at y['loss'][7]" in str(finding)
    assert len(str(finding).splitlines()) <= 10
    result = handmade.result(*[handmade.finding()] * 25)
    assert "15 more findings" in str(result)
    assert repr(result) == "<Result: 25 findings in loss after 20,480 executions>"
    assert repr(finding) == "<Finding non_finite, from seed 1>"


def test_features_are_named_and_close_values_are_told_apart():
    finding = handmade.finding(
        jnp.array([30, 1 + 2.0**-20]),
        jnp.array([30.0, 1.0]),
        feature_names=("age", "ratio"),
        recipe=Recipe(factory="differs_from"),
        output=jnp.array([5.0, 2.00001]),
        expected=jnp.array([5.0, 2.00002]),
    )
    assert "x['ratio'] = 1.000001, was 1" in str(finding)
    assert "y[1] = 2.00001, the reference gives 2.00002" in str(finding)


def test_a_long_chain_keeps_its_ends_and_marks_the_backward_pass():
    first = Operation("div", "model.py", 5, True, ("0.5", "0"), "inf")
    last = Operation("mul", "other.py", 9, True, ("0", "inf"), "nan")
    site = Site("sqrt", "model.py", 5, backward=True, chain=(first,) * 6 + (last,))
    lines = [line.strip() for line in str(handmade.finding(site=site)).splitlines()]
    assert lines[0] == "non_finite: sqrt at model.py:5, backward pass"
    assert lines[1].endswith("differentiating sqrt computes div(0.5, 0) = inf")
    assert lines[3:5] == [
        "then 4 more operations",
        "then mul(0, inf) = nan (backward) at other.py:9",
    ]


def test_a_changed_label_names_both_classes():
    scores, was = jnp.array([0.1, 0.3, 0.2]), jnp.array(2)
    finding = handmade.finding(objective="label_changes", output=scores, expected=was)
    assert "class 1, was 2" in str(finding)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16, np.float32, np.float64])
def test_a_printed_input_reads_back_exactly(dtype):
    drawn = np.frombuffer(np.random.default_rng(0).bytes(1600), dtype)
    finite = drawn[np.isfinite(values.widen(drawn))]
    assert np.array([float(values.exact(v)) for v in finite], dtype).tolist() == finite.tolist()


def test_json_is_standard_and_has_the_values():
    x = {3: (jnp.array([0.5, -jnp.inf], jnp.bfloat16), None), 4: jax.random.key(9)}
    result = handmade.result(handmade.finding(x, site=handmade.SITE))
    document = json.loads(result.to_json(), parse_constant=pytest.fail)
    (finding,) = document["findings"]
    assert finding["input"] == {"3": [[0.5, "-inf"], None], "4": [0, 9]}
    assert (finding["output"], finding["site"]["line"]) == ("nan", 12)
    assert (document["executions"], document["failed_seeds"]) == (20_480, [1])


def test_markup_stays_text_in_a_notebook():
    result = marked_up()
    for shown in (result, result.findings[0]):
        page = Page(shown._repr_html_())
        assert {tag for tag, _ in page.tags} <= {"div", "span"}
        assert page.text.count(MARKUP) == " ".join(str(shown).split()).count(MARKUP) > 0


def test_the_page_is_self_contained_and_keeps_markup_as_text():
    page = Page(marked_up().to_html())
    links = [
        v for _, found in page.tags for k, v in found.items() if k in ("src", "srcset", "href")
    ]
    assert len(links) == 4  # The finding and the margins, light and dark.
    for link in links:
        assert base64.b64decode(link.removeprefix("data:image/png;base64,"))[1:4] == b"PNG"
    assert f"1 finding in {MARKUP}" in page.text


@pytest.mark.parametrize(
    "shape, hint, drawn",
    [
        ((784,), (28, 28), (28, 28)),
        ((64,), (8, 8), (8, 8)),
        ((3, 5, 4), None, (5, 4)),
        ((5, 4, 1), None, (5, 4)),
        ((2, 2, 5, 4), None, (20, 4)),
    ],
)
def test_an_image_shows_where_it_changed(shape, hint, drawn):
    seed = np.full(shape, 9, np.uint8)
    x = seed.copy()
    x.flat[1] = 2
    figure = handmade.finding(x, seed).plot(shape=hint)
    expected = np.zeros(drawn)
    expected[0, 1] = -7
    images = [image.get_array() for axes in figure.axes for image in axes.images]
    assert len(images) == 3
    np.testing.assert_array_equal(images[2], expected)


def test_a_vector_is_drawn_as_bars_and_a_table_by_name():
    heights = [[bar.get_height() for bar in a.patches] for a in handmade.finding().plot().axes]
    np.testing.assert_allclose(heights, [[1, 2, 3], [1, 88.9, 3], [0, 86.9, 0]], rtol=1e-6)

    seed, names = jnp.ones(40), tuple(f"feature {i}" for i in range(40))
    (axes,) = handmade.finding(seed.at[33].set(5), seed, feature_names=names).plot().axes
    assert [text.get_text() for text in axes.texts[4:8]] == ["feature 33", "1", "5", "+4"]
    with pytest.raises(jfuzz.InputError, match="64 elements, but x has 3"):
        handmade.finding().plot(shape=(8, 8))


def test_the_corpus_keeps_its_distances_and_margins_their_values():
    result = handmade.full_result()
    corpus, margins = (panel.axes[0] for panel in result.plot().subfigs)
    points = np.concatenate([corpus.collections[i].get_offsets() for i in (2, 1)])

    def distances(rows):
        return np.linalg.norm(rows[:, None] - rows[None], axis=-1)

    np.testing.assert_allclose(distances(points), distances(result.corpus.coverage), atol=1e-5)
    assert margins.lines[0].get_xydata()[:3].tolist() == [[256, 8], [512, 2], [4096, 0.25]]
    assert "No corpus" in handmade.result().plot().axes[0].texts[0].get_text()


def test_a_corpus_of_one_step_and_one_dimension_can_be_drawn():
    corpus = handmade.full_result().corpus
    corpus = corpus._replace(coverage=corpus.coverage[:, :1], execution=np.array([0, 0, 64, 64]))
    figure = handmade.result(corpus=corpus).plot()
    figure.canvas.draw()
    assert figure.axes[0].collections[1].get_offsets().tolist() == [[64, 1], [64, 4]]


@pytest.mark.parametrize("last, panels", [(64, 1), (128, 2)])
def test_a_corpus_of_one_step_is_left_out_beside_a_fault(last, panels):
    way = Readings((Curve("operand", (1.0, 0.0), (0, 1)),), stops=2)
    finding = handmade.finding(site=Site("log", "model.py", 1, readings=way))
    rows = np.arange(30)
    corpus = Lineage(np.eye(30), rows, rows - 1, 0 * rows, np.where(rows < 29, 64, last))
    assert len(handmade.result(finding, corpus=corpus).plot().subfigs) == panels


def test_importing_jfuzz_leaves_the_heavy_parts_alone():
    heavy = ["matplotlib", "scipy.special", "jfuzz._results.report", "jfuzz._cli"]
    code = f"import sys, jfuzz; print([name for name in {heavy} if name in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def test_a_complex_leaf_is_drawn_as_two():
    figure = handmade.finding(np.complex64([1j, 2]), np.complex64([1, 2])).plot()
    assert [axes.get_title() for axes in figure.axes[::3]] == ["x.real: seed", "x.imag: seed"]
