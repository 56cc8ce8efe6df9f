"""Pallas kernels. Pallas's own interpret mode is the judge of how jfuzz reads them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas import triton

import jfuzz
from jfuzz import domains, objectives, references

slow = lambda *values: pytest.param(*values, marks=pytest.mark.slow)
X = np.float32(np.random.default_rng(0).normal(size=(10, 6)))
like = lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype)


def column_sums(x, slip=None, order="arbitrary"):
    def kernel(x_ref, out_ref, total_ref):
        @pl.when(pl.program_id(0) == (9 if slip == "stale" else 0))
        def _():
            total_ref[...] = jnp.zeros_like(total_ref)

        rows = 4 * pl.program_id(0) + jax.lax.broadcasted_iota(np.int32, x_ref.shape, 0)
        block = x_ref[...]  # overhang
        block = jnp.where(rows < len(x), block, 0) if slip != "overhang" else block
        total_ref[...] += block.sum(0)  # stale
        out_ref[...] = total_ref[...]

    return pl.pallas_call(
        kernel,
        like(x[0]),
        grid=(pl.cdiv(len(x), 4),),
        in_specs=[pl.BlockSpec((4, 6), lambda i: (i + (slip == "map"), 0))],
        out_specs=pl.BlockSpec((6,), lambda i: (0,)),
        scratch_shapes=[pltpu.VMEM((6,), x.dtype)],
        compiler_params=pltpu.CompilerParams(dimension_semantics=(order,)),
    )(x)


def picked_rows(x):
    """With scalar prefetch, a squeezed axis, and a grid whose size is computed."""

    def kernel(order_ref, x_ref, out_ref):
        out_ref[...] = x_ref[...] * order_ref[pl.program_id(0)] / pl.num_programs(0)

    order = jnp.argsort(x[:, 0])
    specs = {
        "in_specs": [pl.BlockSpec((None, 6), lambda i, order: (order[i], 0))],
        "out_specs": pl.BlockSpec((None, 6), lambda i, order: (i, 0)),
    }
    grid = pltpu.PrefetchScalarGridSpec(1, (order.max() + 1,), **specs)
    return pl.pallas_call(kernel, like(x), grid_spec=grid)(order, x)


def in_place(x):
    def kernel(x_ref, out_ref):
        out_ref[pl.ds(2, 3), 1] = 2 * x_ref[pl.ds(1, 3), 0]

    return pl.pallas_call(kernel, like(x), input_output_aliases={0: 0})(x)


def masked(x):
    def kernel(x_ref, out_ref):
        at, is_inside = pl.ds(4 * pl.program_id(0), 4), 4 * pl.program_id(0) + jnp.arange(4) < 10
        part = triton.load(x_ref.at[at], mask=is_inside, other=0.0)
        triton.store(out_ref.at[at], part - part.sum(), mask=is_inside)

    return pl.pallas_call(kernel, like(x[:, 0]), grid=(3,))(x[:, 0])


def copied(x):
    def kernel(x_ref, out_ref, buffer_ref, semaphore):
        copy = pltpu.make_async_copy(x_ref.at[pl.ds(2, 4)], buffer_ref, semaphore)
        copy.start()
        copy.wait()
        out_ref[...] = jnp.sin(buffer_ref[...])

    scratch = [pltpu.VMEM((4, 6), x.dtype), pltpu.SemaphoreType.DMA]
    anywhere = [pl.BlockSpec(memory_space=pl.ANY)]
    return pl.pallas_call(kernel, like(x[:4]), in_specs=anywhere, scratch_shapes=scratch)(x)


def reshaped(x):
    def kernel(x_ref, out_ref):
        out_ref[...] = (x_ref.reshape(4, 15)[...] + jnp.arange(15.0)).reshape(10, 6)

    return pl.pallas_call(kernel, like(x))(x)


def batched(x):
    return jax.vmap(column_sums)(jnp.stack([x, 2 * x]))


@pytest.mark.parametrize(
    "fn", [column_sums, picked_rows, in_place, masked, copied, reshaped, batched]
)
def test_an_opened_kernel_computes_what_interpret_mode_does(fn):
    with pltpu.force_tpu_interpret_mode(True):
        expected = jax.jit(fn)(X)
    opened = references.in_dtype(fn, "float32")
    assert "pallas_call" not in str(jax.make_jaxpr(opened)(X))
    np.testing.assert_allclose(jax.jit(opened)(X), expected, rtol=1e-6, equal_nan=False)


@pytest.mark.parametrize("slip", ["stale", slow("overhang")])
def test_memory_that_was_never_written_is_named_where_it_is_read(slip):
    (finding,) = jfuzz.explain(functools.partial(column_sums, slip=slip), X).findings
    assert finding.site.source.endswith(f"# {slip}") and "never written" in str(finding)


@pytest.mark.parametrize(
    "options, words",
    [({"order": "parallel"}, "parallel"), slow({"slip": "map"}, "doesn't fit"), slow({}, "passes")],
)
def test_a_kernels_own_errors(options, words):
    fn = functools.partial(column_sums, **options)
    result = jfuzz.explain(fn, X[:8], objective=objectives.runtime_error())
    assert words in str(result) if options else result.status == "passed"


@pytest.mark.slow
def test_a_kernel_is_compared_over_named_sizes():
    rows = domains.size(2, 10, step=4, name="rows")
    options = {"domain": domains.arrays((rows, 6), domains.box(-1, 1)), "max_executions": 256}
    result = jfuzz.compare(column_sums, lambda x: x.sum(0), **options)
    assert result.status == "passed"
    assert [tried.shape for tried in result.shapes] == ["rows=2", "rows=6", "rows=10"]


@pytest.mark.slow
def test_a_kernel_in_half_precision_has_its_error():
    domain = domains.arrays((10, 6), domains.box(1, 2), dtype="bfloat16")
    (finding,) = jfuzz.worst_error(column_sums, domain=domain, max_executions=256).findings
    truth = np.float64(finding.input).sum(0)
    assert finding.error == pytest.approx(np.abs(np.float64(finding.output) - truth).max())
    assert finding.error > 0.03


@pytest.mark.slow
def test_what_cant_be_opened_still_runs_and_says_so():
    def kernel(x_ref, out_ref):
        out_ref[...] = jnp.log(x_ref.bitcast(np.int32)[...].astype(np.float32))

    fn = lambda x: pl.pallas_call(kernel, like(x))(x)
    with pytest.warns(jfuzz.HealthWarning, match="kernel_unopened"):
        assert jfuzz.explain(fn, X).status == "failed"
    with pytest.raises(jfuzz.InputError, match="plain implementation"):
        jfuzz.worst_error(fn, np.abs(X)[None], max_executions=64)
    options = {"domain": domains.box(-1, 1), "max_findings": 1}
    with pytest.warns(jfuzz.HealthWarning):
        assert jfuzz.run(fn, np.abs(X)[None] / 9, **options).findings


def doubled(x, blocks):
    def kernel(x_ref, out_ref):
        out_ref[...] = 2 * x_ref[...]

    spec = pl.BlockSpec((4, 6), lambda i: (i, 0))
    return pl.pallas_call(kernel, like(x), grid=(blocks,), in_specs=[spec], out_specs=spec)(x)


def test_a_grid_that_is_too_small_leaves_the_output_unwritten():
    (finding,) = jfuzz.explain(lambda x: doubled(x, len(x) // 4), X).findings
    assert "grid=" in finding.site.source and "output were never written" in str(finding)


@pytest.mark.slow
def test_a_store_that_never_runs_is_blamed_on_its_condition():
    def total(x):
        def kernel(x_ref, out_ref):
            @pl.when(pl.program_id(0) > 0)
            def _():
                out_ref[...] = jnp.sin(x_ref[...])

        spec = pl.BlockSpec((5, 6), lambda i: (i, 0))
        return pl.pallas_call(kernel, like(x), grid=(2,), in_specs=[spec], out_specs=spec)(x)

    assert "pl.when" in jfuzz.compare(total, jnp.sin, X[None]).findings[0].site.source


@pytest.mark.slow
def test_a_value_that_a_right_gradient_uses_block_by_block_is_not_blamed():
    def by_blocks(body, *arrays):
        def kernel(*refs):
            refs[-1][...] = body(*(ref[...] for ref in refs[:-1]))

        spec = pl.BlockSpec((5, 6), lambda i: (i, 0))
        specs = {"in_specs": [spec] * len(arrays), "out_specs": spec}
        return pl.pallas_call(kernel, like(X), grid=(2,), **specs)(*arrays)

    def plain(a, b):
        return jnp.sin(a) * b

    def of_b(shifted, g):
        return jnp.tanh(shifted - 3) * g  # The slip.

    def backward(saved, g):
        shifted = saved[0] + 3  # The reference has no such value.
        of_a = by_blocks(lambda s, b, g: jnp.cos(s - 3) * b * g, shifted, saved[1], g)
        return of_a, by_blocks(of_b, shifted, g)

    fused = jax.custom_vjp(lambda a, b: plain(a, b))
    fused.defvjp(lambda a, b: (plain(a, b), (a, b)), backward)
    site = jfuzz.compare(fused, plain, (X[None], X[None, ::-1])).findings[0].site
    assert "The slip" in site.source


def sums_in_the_wrong_order(x):
    def kernel(x_ref, out_ref):
        out_ref[...] = jnp.where(pl.program_id(0) > 0, out_ref[...], 0) + x_ref[...]

    return pl.pallas_call(
        kernel,
        like(x[:5]),
        grid=(2, 2),
        in_specs=[pl.BlockSpec((5, 3), lambda k, i: (k, i))],
        out_specs=pl.BlockSpec((5, 3), lambda k, i: (0, i)),
        compiler_params=pltpu.CompilerParams(dimension_semantics=("arbitrary", "arbitrary")),
    )(x)


def counts_the_overhang(x):
    def kernel(x_ref, out_ref):
        out_ref[...] = (x_ref[...] > 0).sum(0, keepdims=True, dtype=x.dtype)

    specs = [pl.BlockSpec((rows, 6), lambda i: (i, 0)) for rows in (4, 1)]
    call = pl.pallas_call(kernel, like(x[:3]), grid=(3,), in_specs=specs[:1], out_specs=specs[1])
    return call(x).sum(0)


@pytest.mark.slow
@pytest.mark.parametrize(
    "fn, reference, words",
    [
        (sums_in_the_wrong_order, lambda x: x[:5] + x[5:], "comes back to a block"),
        (counts_the_overhang, lambda x: (x > 0).sum(0, dtype=x.dtype), "past the end"),
    ],
)
def test_a_kernel_that_is_right_only_in_interpret_mode_fails(fn, reference, words):
    with pltpu.force_tpu_interpret_mode(True):
        np.testing.assert_allclose(fn(X), reference(X))
    result = jfuzz.compare(fn, reference, X[None], max_executions=64)
    assert words in str(result.findings[0])
    assert jfuzz.replay(fn, result, objective=objectives.differs_from(reference)).status == "failed"


def logarithms(x):
    def kernel(x_ref, out_ref):
        out_ref[...] = jnp.log(x_ref[...])

    return pl.pallas_call(kernel, like(x))(x)


def test_an_exported_test_runs_a_kernel_that_a_plain_call_cannot():
    exec(jfuzz.explain(logarithms, X).findings[0].as_test(), scope := {})
    with pytest.raises(AssertionError):
        next(value for name, value in scope.items() if name.startswith("test_"))()


@pytest.mark.slow
def test_a_comparison_reports_an_index_that_only_the_cpu_clamps():
    def kernel(table_ref, page_ref, out_ref):
        out_ref[...] = page_ref[...]

    def gathered(table, pages):
        read = pl.BlockSpec((1, 6), lambda i, table: (table[i], 0))
        written = pl.BlockSpec((1, 6), lambda i, table: (i, 0))
        grid = pltpu.PrefetchScalarGridSpec(1, (2,), [read], written)
        return pl.pallas_call(kernel, like(pages[:2]), grid_spec=grid)(table, pages)

    options = {"domain": (domains.box(0, len(X)), domains.fixed()), "max_executions": 256}
    seeds = np.int32([[0, 1]]), X[None]
    result = jfuzz.compare(gathered, lambda table, pages: pages[table], seeds, **options)
    (finding,) = result.findings
    assert finding.objective == "kernel_error" and len(X) in finding.input[0]


def lower_triangle(x, slip=None):
    def kernel(x_ref, out_ref):
        row = pl.program_id(1 if slip == "axis" else 0)  # axis
        rows, columns = (jax.lax.broadcasted_iota(np.int32, (4, 4), axis) for axis in (0, 1))
        rows += row if slip == "offset" else 4 * row  # offset
        columns += 4 * pl.program_id(1)
        out_ref[...] = jnp.where(columns <= rows, jnp.exp(x_ref[...]), 0)

    block = pl.BlockSpec((4, 4), lambda i, j: (i, j))
    return pl.pallas_call(kernel, like(x), grid=(3, 3), in_specs=[block], out_specs=block)(x)


@pytest.mark.parametrize("slip", ["offset", slow("axis")])
def test_a_slip_in_a_blocks_position_is_named_at_its_line(slip):
    domain = domains.arrays((12, 12), domains.box(-1, 1))
    fn = functools.partial(lower_triangle, slip=slip)
    (finding,) = jfuzz.compare(fn, lambda x: jnp.tril(jnp.exp(x)), domain=domain).findings
    assert finding.site.source.endswith(f"# {slip}")
    assert "the result is then the reference's" in finding.site.evidence


@pytest.mark.slow
def test_the_programs_of_a_gpu_kernel_may_run_in_any_order():
    def kernel(x_ref, out_ref):
        @pl.when(pl.program_id(0) == 0)
        def _():
            out_ref[...] = jnp.zeros_like(out_ref)

        out_ref[...] += x_ref[...].sum(0)

    def total(x):
        rows, options = pl.BlockSpec((2, 6), lambda i: (i, 0)), triton.CompilerParams()
        return pl.pallas_call(kernel, like(x[0]), grid=5, in_specs=[rows], compiler_params=options)(
            x
        )

    (finding,) = jfuzz.compare(total, lambda x: x.sum(0), X[None], max_executions=64).findings
    assert finding.objective == "kernel_error"
