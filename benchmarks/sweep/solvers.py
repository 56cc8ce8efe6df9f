"""Diffrax, Optimistix and Lineax, on problems whose answers have a closed form."""

from benchmarks.sweep.entries import PLACE, SCALE, Range, above, named, within


def solver(name, call, exact, **ranges):
    return named(name, call, exact, gradients=False, by_formula=True, **ranges)


def bracketed(solve, method, fn):
    """The answer is a share `u` of the way along the interval."""
    return solver(
        f"optimistix.{method}",
        f"optx.{solve}(lambda y, _: {fn}, optx.{method}(1e-4, 1e-4), a + w / 2,"
        " options={'lower': a, 'upper': a + w}).value",
        "a + u * w",
        a=PLACE,
        w=above(0.1, 100),
        u=Range(0, 1, (0.1, 0.9)),
    )


def linear(method, tags=""):
    """The matrix is symmetric, and its diagonal dominates."""
    return solver(
        f"lineax.{method}",
        f"lx.linear_solve(lx.MatrixLinearOperator(jnp.array([[1 + d[0], r], [r, 1 + d[1]]]){tags}),"
        f" b, lx.{method}(1e-4, 1e-4)).value",
        "solve([[1 + d[0], r], [r, 1 + d[1]]], b)",
        d=above(0, 100)[2],
        r=Range(-0.9, 0.9, (-0.9, 0.9)),
        b=PLACE[2],
    )


# fmt: off
DIFFRAX = [
    solver("diffrax.Tsit5", "integrated(lambda y: -k * y, diffrax.Tsit5(), y, t, t + s)",
           "y * exp(-k * s)", k=above(0, 10), y=PLACE, t=PLACE, s=above(0, 10)),
    solver("diffrax.Euler", "integrated(lambda y: v, diffrax.Euler(), y, t, t + s, dt)",
           "y + v * s", v=within(10), y=PLACE, t=PLACE, s=above(0, 10), dt=above(0.01, 10)),
    named("diffrax.LinearInterpolation",
          "diffrax.LinearInterpolation(d.cumsum(), y).evaluate(d[0] + u * (d[1] + d[2]))",
          "interpolate(d[0] + u * (d[1] + d[2]), d.cumsum(), y)",
          d=above(0.1, 100)[3], y=PLACE[3], u=Range(0, 1, (0.1, 0.9)), gradients=False),
]

OPTIMISTIX = [
    bracketed("root_find", "Bisection", "y - (a + u * w)"),
    bracketed("minimise", "GoldenSearch", "(y - (a + u * w))**2"),
    solver("optimistix.BFGS",
           "optx.minimise(lambda y, _: s * ((y - m)**2).sum(), optx.BFGS(1e-5, 1e-5), y).value",
           "m", s=SCALE, m=PLACE[2], y=PLACE[2]),
    solver("optimistix.Dogleg",
           "optx.least_squares(lambda y, _: s * (y - m), optx.Dogleg(1e-5, 1e-5), y).value",
           "m", s=SCALE, m=PLACE[2], y=PLACE[2]),
]

LINEAX = [linear("CG", ", lx.positive_semidefinite_tag"), linear("BiCGStab"), linear("GMRES")]
# fmt: on
