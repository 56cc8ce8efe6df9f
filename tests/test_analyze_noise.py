"""`jfuzz.analyze_noise` as users call it. `test_verdicts` checks it against brute force."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jfuzz

# The class is that of the larger of the first two columns. The last row is labelled wrongly.
TABLE = pd.DataFrame({"<a>": [10, 2, 50, 1], "$b$": [8, 3, 0, 2], "idle": [1, 1, 1, 1]})
LABELS = [0, 1, 0, 0]


def larger(rows):
    return rows[:, :2]


@pytest.fixture(scope="module")
def report():
    return jfuzz.analyze_noise(larger, TABLE, LABELS, batched=True, step=0.03, max_noise=0.3)


def test_tolerances_and_witnesses(report):
    np.testing.assert_array_equal(report.first_flip, [0.12, 0.21, np.inf, np.nan])
    np.testing.assert_array_equal(report.tolerances, [0.09, 0.18, 0.3, np.nan])
    assert (report.tolerance, report.complete) == (0.09, True)
    noisy = TABLE.to_numpy()[:2] * (1 + report.witnesses[:2])
    assert larger(noisy).argmax(1).tolist() == report.flips_into[:2].tolist() == [1, 0]


def test_counts_bias_and_sensitivity(report):
    # At 12 % only (-12, +12) flips the first row, with any of 9 values for the idle column.
    assert [report.count(noise) for noise in (0, 0.11, 0.12, 0.14)] == [0, 0, 9, 9]
    assert type(report.count(0.12)) is int
    np.testing.assert_array_equal(report.bias(0.2).first_flip, [[np.inf, 0.12], [np.inf] * 2])
    assert report.bias(0.3).inputs.tolist() == [[0, 1], [1, 0]]
    found = report.sensitivity(0.12)
    assert found.features == tuple(TABLE.columns)
    assert (found.positive, found.negative) == ([0, 9, 4], [9, 0, 4])
    np.testing.assert_array_equal(found.alone, [0.21, 0.27, np.inf])


def test_text_html_and_plots(report):
    pytest.importorskip("matplotlib").use("agg")
    bias, found = report.bias(0.2), report.sensitivity(0.12)
    assert "larger tolerates +/-9 % noise" in str(report) and "<a> -12 %" in str(report)
    assert "class 0 to 1: 1 of 2 inputs, from 12 % on" in str(bias)
    for shown in (report, found):
        assert "&lt;a&gt;" in shown._repr_html_() and "<a>" not in shown._repr_html_()
    steps = report.plot().axes[0].lines[0].get_xydata()
    assert steps[steps[:, 1] > 0][0].tolist() == [12, 50]
    assert [text.get_text() for text in bias.plot().axes[0].texts] == ["1 of 2"]
    assert [bar.get_width() for bar in found.plot().axes[0].patches][:2] == [-100, 0]


def test_added_noise_on_named_columns(capsys):
    scale = pd.Series({"idle": 1, "$b$": 2, "<a>": 100})
    options = {"where": ["$b$"], "scale": scale, "step": 0.4, "max_noise": 2, "progress": True}
    report = jfuzz.analyze_noise(larger, TABLE, LABELS, batched=True, **options)
    np.testing.assert_array_equal(report.first_flip, [1.2, 0.8, np.inf, np.nan])
    assert "/3" in capsys.readouterr().err


def test_without_time_it_claims_nothing():
    report = jfuzz.analyze_noise(larger, TABLE, LABELS, batched=True, max_seconds=1e-9)
    assert (report.tolerance, report.complete) == (0, False)
    assert "at least" in str(report) and not report.bias(0.5).complete
    with pytest.raises(TimeoutError, match="the time ran out"):
        report.count(0.5)


def test_without_a_bound_rule_it_still_finds_flips():
    fn = lambda x: jnp.sort(x)[:2] * jnp.array([1.2, 1])
    report = jfuzz.analyze_noise(fn, [[1.0, 2, 3]], [1])
    assert (report.tolerance, report.complete) == (0, False) and "sort" in report.reason
    assert fn(np.float32([1, 2, 3] * (1 + report.witnesses[0]))).argmax() == 0


def test_a_model_that_is_always_wrong_has_no_tolerance():
    with pytest.warns(jfuzz.HealthWarning, match="no input is correct"):
        report = jfuzz.analyze_noise(larger, TABLE[:1], [1], batched=True)
    assert math.isnan(report.tolerance) and report.count(0.1) == 0
    assert "misclassifies every input" in str(report)


BAD = {
    "step must be a positive number": dict(step=0),
    "is above max_noise": dict(step=2),
    "there are 4 inputs": dict(labels=[0, 1]),
    "whole numbers from 0 to 1": dict(labels=[1, 2, 1, 2]),
    "labels holds 'cat'": dict(labels=["cat"] * 4),
    "no column of the inputs": dict(where=["c"]),
    "beyond the 3 features": dict(where=[3]),
    "at least one feature": dict(where=[False] * 3),
    "scale must be finite": dict(scale=[1, 2]),
    "holds an infinity": dict(inputs=np.full((4, 3), np.inf)),
    "must be one array": dict(inputs={"a": np.ones((4, 3))}),
    "argmax of a single score": dict(fn=lambda rows: rows[:, :1]),
    "one vector of class scores": dict(fn=lambda rows: (rows, rows)),
    "hold NaN before any noise": dict(fn=lambda rows: jnp.log(-rows)),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input(message):
    given = dict(fn=larger, inputs=TABLE, labels=LABELS, batched=True)
    with pytest.raises(jfuzz.InputError, match=message):
        jfuzz.analyze_noise(**given | BAD[message])


@pytest.mark.parametrize("noise", [12, -0.1, math.nan, "0.1", None])
def test_a_query_outside_the_analysis_is_refused(report, noise):
    with pytest.raises(jfuzz.InputError, match="0.12 is 12 %"):
        report.count(noise)


@pytest.mark.parametrize(
    "scale, message",
    [(pd.Series({"B": 100.0, "a": 0.0}), "scale names 'B'"), ({"a": 1.0}, "no entry for 'b'")],
)
def test_a_misspelt_or_missing_feature_is_refused(scale, message):
    with pytest.raises(jfuzz.InputError, match=message):
        jfuzz.analyze_noise(lambda x: x, pd.DataFrame({"a": [10.0], "b": [8.0]}), [0], scale=scale)


def test_many_inputs_are_classified_as_each_is_alone():
    inputs = np.float32(np.random.default_rng(0).integers(1, 4, (1500, 2)))
    report = jfuzz.analyze_noise(lambda x: x, inputs, np.zeros(1500), max_seconds=1e-3)
    assert np.array_equal(~np.isnan(report.first_flip), inputs[:, 0] >= inputs[:, 1])


def test_debugging_settings_and_another_default_device_change_nothing():
    with (
        jax.debug_nans(True),
        jax.debug_infs(True),
        jax.numpy_dtype_promotion("strict"),
        jax.default_device(jax.devices()[-1]),
    ):
        report = jfuzz.analyze_noise(lambda x: x, np.array([[10.0, 8.0]]), [0])
        assert (report.tolerance, report.count(0.12)) == (0.11, 3)
