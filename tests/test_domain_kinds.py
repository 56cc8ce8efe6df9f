"""Tokens, images, the simplex, keys and custom domains: all that they give is valid."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import ndimage

import jfuzz
from jfuzz import domains, mutators, objectives, strategies
from jfuzz._core.types import take
from jfuzz.domains._space import Space

PAD, END = 0, 1
TEXTS = np.int32([[5, 6, 7, 8, 9, 10, 11, 12, END, PAD], [7, 8, 9, END, 4, 5, END, PAD, PAD, PAD]])
IMAGE = np.float32(ndimage.gaussian_filter(np.random.default_rng(0).random((15, 15)), 1))


def mutants(seeds, domain, strategy, n=400):
    """Distinct inputs that the search tries, by making every change a failure."""
    result = jfuzz.run(
        lambda x: x,
        seeds,
        objective=objectives.output_changes(),
        domain=domain,
        strategy=strategy,
        per_seed=n,
        batch_size=n,
        max_executions=2 * n,
    )
    return np.asarray(result.failures.inputs), seeds[result.failures.seed_index]


def test_tokens_keep_special_ones_and_the_budget():
    mixed = strategies.random_walk(mutators=[mutators.gaussian(), mutators.block_noise()])
    found, seeds = mutants(TEXTS, domains.tokens(20, keep=(PAD, END), max_changes=2), mixed, 100)
    assert (np.where(seeds <= END, found == seeds, (found > END) & (found < 20))).all()
    assert set((found != seeds).sum(1)) == {1, 2}


def test_a_text_gets_one_substitution_insertion_or_deletion():
    found, _ = mutants(TEXTS[:1], domains.tokens(20, keep=[PAD, END]), strategies.seed_noise(), 200)
    seed, kinds = TEXTS[0, :8], set()
    for text in found[:, :8]:
        ways = {"substitute"} if (text != seed).sum() == 1 else set()
        for n in range(8):
            if any((np.delete(text, n) == rest).all() for rest in (seed[1:], seed[:-1])):
                ways.add("insert")
            if any((np.delete(seed, n) == rest).all() for rest in (text[1:], text[:-1])):
                ways.add("delete")
        assert ways
        kinds |= ways if len(ways) == 1 else set()
    assert kinds == {"substitute", "insert", "delete"}


def transformed(domain, image, *code):
    (chart,) = Space(domain, image).charts
    return np.asarray(jax.jit(chart.decode)(jnp.float32(code), image))


def test_image_transforms_match_scipy():
    def only(**limit):
        domain = domains.image_transforms(**limit, within=(0, 1))
        return transformed(domain, IMAGE, *[1] * (1 + ("shift" in limit)))

    edge = dict(order=1, mode="nearest")
    pairs = [
        (only(rotation=20), ndimage.rotate(IMAGE, 20, reshape=False, **edge)),
        (only(shift=0.1), ndimage.shift(IMAGE, 1.5, **edge)),
        (only(scale=0.25), ndimage.affine_transform(IMAGE, np.eye(2) / 1.25, 1.4, **edge)),
        (only(shear=45), ndimage.affine_transform(IMAGE, [[1, 0], [1, 1]], (0, -7), **edge)),
        (only(blur=1), ndimage.gaussian_filter(IMAGE, 1, mode="nearest")),
        (only(brightness=0.5), np.minimum(IMAGE + 0.5, 1)),
        (only(contrast=0.5), 1.5 * IMAGE - 0.5 * IMAGE.mean()),
    ]
    for got, wanted in pairs:
        np.testing.assert_allclose(got, wanted, atol=2e-4)
    assert np.std(only(noise=0.05) - IMAGE) == pytest.approx(0.05, rel=0.15)


def test_every_layout_is_the_same_image_and_no_change_is_the_seed():
    domain, code = domains.image_transforms(rotation=30, blur=1), (0.5, 0.7)
    colour = np.stack([IMAGE] * 3)
    flat = domains.image_transforms(rotation=30, blur=1, shape=(15, 15))
    for other in (
        transformed(domain, colour, *code)[1],
        transformed(domain, colour.transpose(1, 2, 0), *code)[..., 1],
        transformed(flat, IMAGE.ravel(), *code).reshape(15, 15),
    ):
        np.testing.assert_allclose(other, transformed(domain, IMAGE, *code), atol=1e-6)
    assert (transformed(domains.image_transforms(), IMAGE, *[0] * 10) == IMAGE).all()


def test_a_finding_says_which_transform_it_needs(tmp_path):
    pixels = np.uint8(200 * IMAGE)
    result = jfuzz.run(
        lambda image: image.mean(),
        pixels[None],
        objective=objectives.violates(lambda x, y: pixels.mean() + 40 - y),
        domain=domains.image_transforms(brightness=0.2, rotation=10, blur=1, within=(0, 255)),
        max_findings=1,
        save_to=tmp_path / "run",
    )
    assert result.findings[0].input.dtype == np.uint8
    assert "seed 0 with brightness 1" in str(jfuzz.load(tmp_path / "run"))
    assert "," not in result.findings[0].transforms


def test_the_simplex_is_sampled_evenly_and_its_faces_are_reached():
    seeds = np.asarray(domains.sample(domains.simplex(), jnp.zeros(3), 4000))
    np.testing.assert_allclose(seeds.sum(1), 1, atol=1e-6)
    assert np.mean(seeds[:, 0] > 0.5) == pytest.approx(0.25, abs=0.03)
    entropy = lambda p: -jnp.sum(p * jnp.log(p))
    (finding,) = jfuzz.run(entropy, seeds[:4], domain=domains.simplex(), max_findings=1).findings
    assert finding.input.min() == 0 and finding.input.sum() == pytest.approx(1)


@pytest.mark.parametrize("make", [jax.random.key, jax.random.PRNGKey])
@pytest.mark.slow
def test_a_rare_draw_is_found(make, tmp_path):
    def fn(x):
        return jnp.log(jax.random.uniform(x["key"]) - x["floor"])

    seeds = {"key": jax.random.split(make(0), 2), "floor": np.float32([1e-3, 1e-3])}
    domain = {"key": domains.keys(), "floor": domains.fixed()}
    result = jfuzz.run(fn, seeds, domain=domain, max_findings=1, save_to=tmp_path / "run")
    assert jax.random.uniform(result.findings[0].input["key"]) <= 1e-3
    assert "x['key']" in str(jfuzz.replay(fn, tmp_path / "run"))


def test_a_custom_domain_holds_across_leaves():
    def project(x):
        return x | {"v": x["v"] * x["length"] / jnp.linalg.norm(x["v"])}

    seeds = {"v": np.float32([[2, 0, 0], [0, 0.6, 0.8]]), "length": np.float32([2, 1])}
    domain = domains.custom(project, within={"v": domains.box(-2, 2), "length": domains.fixed()})
    fn = lambda x: jnp.sqrt(1.7 * x["length"] + x["v"].sum())
    result = jfuzz.run(fn, seeds, domain=domain, per_seed=5)
    assert result.failed_seeds.all()
    for x in (result.findings[0].input, *(take(result.failures.inputs, n) for n in range(10))):
        assert x["length"] in (1, 2) and np.linalg.norm(x["v"]) == pytest.approx(x["length"])


BAD = [
    ("needs integer ids", lambda: domains.tokens(9), IMAGE),
    ("ids run from 0 to 8", lambda: domains.tokens(9), TEXTS),
    ("keep must be token ids", lambda: domains.tokens(20, keep="<pad>"), TEXTS),
    ("give shape=", domains.image_transforms, IMAGE),
    ("below 1", lambda: domains.image_transforms(shift=4), IMAGE[None]),
    ("must be one number", lambda: domains.image_transforms(rotation=(-5, 5)), IMAGE[None]),
    ("sums to", domains.simplex, IMAGE),
    ("masked.. can't", lambda: domains.masked(domains.simplex(), True), np.eye(2)),
    ("needs JAX keys", domains.keys, TEXTS),
    ("project changes", lambda: domains.custom(jnp.sort), IMAGE),
    ("must return the shapes", lambda: domains.custom(jnp.sum), IMAGE),
    ("without a step", lambda: domains.custom(abs, within=domains.box(0, 20, step=1)), TEXTS),
]


@pytest.mark.parametrize("message, make, seeds", BAD)
def test_bad_input(message, make, seeds):
    with pytest.raises(jfuzz.InputError, match=message):
        jfuzz.run(lambda x: x * 1.0, seeds, domain=make())
