"""All that jfuzz knows of stable formulas. A row only makes a proposal, which `trying` checks.

A letter stands for any expression, and `**k` for options such as an axis. `moved(x, **k)` is any
indexing, reshape or cast of `x`. A row also matches what other rows make of an expression.
"""

IDENTITIES = """
    # Whatever has a logarithm of its own can be seen as an exponential.
    log(exp(x)) -> x
    moved(exp(x), **k) -> exp(moved(x, **k))
    softmax(x, **k) -> exp(log_softmax(x, **k))
    sigmoid(x) -> exp(log_sigmoid(x))
    ndtr(x) -> exp(log_ndtr(x))
    pdf(d, x, **k) -> exp(logpdf(d, x, **k))
    pmf(d, x, **k) -> exp(logpmf(d, x, **k))
    cdf(d, x, **k) -> exp(logcdf(d, x, **k))
    sf(d, x, **k) -> exp(logsf(d, x, **k))
    gamma(x) -> exp(gammaln(x))
    det(x) -> exp(logdet(x))
    cosh(x) -> exp(logaddexp(x, -x) - log(2))
    a * b -> exp(log(a) + log(b))
    a / b -> exp(log(a) - log(b))
    a ** p -> exp(p * log(a))
    exp(x) ** 2 -> exp(2 * x)
    i0(x) -> exp(abs(x) + log_of(i0e(x)))
    1 + exp(x) -> exp(softplus(x))
    exp(a) + exp(b) -> exp(logaddexp(a, b))
    exp(a) - exp(b) -> exp(a + log(-expm1(b - a)))
    expm1(x) -> exp(x + log1mexp(-x))
    prod(x, **k) -> exp(sum(log(x), **k))
    sum(exp(x), **k) -> exp(logsumexp(x, **k))
    sum(w * exp(x), **k) -> exp(weighted_logsumexp(x, w, **k))
    exp(x) @ w -> exp(matmul_of_exp(x, w))
    mean(exp(x), **k) -> exp(logsumexp(x, **k) - log(count(x, **k)))

    # Ratios of exponentials.
    exp(x) / sum(exp(x), **k) -> softmax(x, **k)
    exp(x) / (1 + exp(x)) -> sigmoid(x)
    exp(a) / (exp(a) + exp(b)) -> sigmoid(a - b)
    exp(a) / (1 + exp(x)) -> exp(a - softplus(x))
    a / (1 + exp(x)) -> a * sigmoid(-x)
    moved(sigmoid(x), **k) -> sigmoid(moved(x, **k))
    (exp(x) - exp(-x)) / (exp(x) + exp(-x)) -> tanh(x)
    (exp(x) - 1) / (exp(x) + 1) -> tanh(x / 2)
    sinh(x) / cosh(x) -> tanh(x)

    # Near 1, and in the tails.
    log(1 + x) -> log1p(x)
    log(1 - x) -> log1p(-x)
    exp(x) - 1 -> expm1(x)
    1 - exp(x) -> -expm1(x)
    a**p - 1 -> expm1(p * log_of(a))
    log1p(exp(x)) -> softplus(x)
    log1p(-sigmoid(x)) -> log_sigmoid(-x)
    log1p(-tanh(x) ** 2) -> 2 * (log(2) - x - softplus(-2 * x))
    1 - sigmoid(x) -> sigmoid(-x)
    1 - ndtr(x) -> ndtr(-x)
    1 - cdf(d, x, **k) -> sf(d, x, **k)
    1 - erf(x) -> erfc(x)
    1 + erf(x) -> erfc(-x)
    1 - cos(x) -> 2 * sin(x / 2) ** 2
    sigmoid(a) - sigmoid(b) -> exp(log_sigmoid(a) + log_sigmoid(-b) + log1mexp(b - a))
    ndtr(a) - ndtr(b) -> exp(log_ndtr_gap(a, b))

    # Roots, squares and inverses.
    mean(x**2, **k) - mean(x, **k) ** 2 -> var(x, **k)
    sqrt(var(x, **k)) -> std(x, **k)
    sum(a**2) + sum(b**2) - 2 * (a @ b) -> sum((a - b) ** 2)
    sum(a**2) - 2 * (a @ b) + sum(b**2) -> sum((a - b) ** 2)
    a**2 - b**2 -> (a - b) * (a + b)
    sqrt(a**2 + b**2) -> hypot(a, b)
    sqrt(a**2 + b**2) -> scaled_hypot(a, b)
    sqrt(sum(x**2, **k)) -> scaled_norm(x, **k)
    norm(x, **k) -> scaled_norm(x, **k)
    sqrt(x**2 + 1) -> hypot(x, 1)
    sqrt(a) - sqrt(b) -> quotient(a - b, sqrt(a) + sqrt(b))
    sqrt(a) - b -> quotient(a - b**2, sqrt(a) + b)
    sqrt(x) ** 2 -> x
    sqrt(x**2) -> abs(x)
    sqrt(a * x**2) -> a**0.5 * abs(x)
    norm(x, **k) ** 2 -> sum(x**2, **k)
    log(x + sqrt(x**2 + 1)) -> arcsinh(x)
    log(x + sqrt(x**2 - 1)) -> arccosh(x)
    arctanh(tanh(x)) -> x
    logit(sigmoid(x)) -> x

    # Removable singularities. `ratio` cancels common factors, and needs some.
    a * log(b) -> xlogy(a, b)
    expm1(y) / x -> ratio(y, x) * expm1_over(y)
    x / expm1(y) -> ratio(x, y) / expm1_over(y)
    log1p(y) / x -> ratio(y, x) * log1p_over(y)
    tanh(y) / x -> ratio(y, x) * tanh_over(y)
    sin(y) / x -> ratio(y, x) * sin_over(y)
    x / sin(y) -> ratio(x, y) / sin_over(y)
    a**2 / b**2 -> (a / b) ** 2

    # Tidying, and ways to the rows above.
    --x -> x
    1 * x -> x
    log(1) - x -> -x
    -(-a * b) -> a * b
    -(-a / b) -> a / b
    -(a - b) -> b - a
    (x + a) - x -> a
    (x - a) - x -> -a
    x - (x + a) -> -a
    (x + a) - (x + b) -> a - b
    (x - a) - (x + b) -> -(a + b)
    -a / b -> -(a / b)
    a / -b -> -(a / b)
    a * b / x -> a * (b / x)
"""


def _over_x(function: str, radius: float, series: str) -> str:
    """Within `radius`, the series has the value and the slope to all the digits of float32."""
    return f"where(abs(x) < {radius}, {series}, {function}(x) / where(abs(x) < {radius}, 1, x))"


# The stable functions that JAX lacks. They are spelled out last, so no row takes them apart.
DEFINITIONS = f"""
    quotient(a, b) -> a / b
    log_of(x) -> log(x)
    scaled_hypot(a, b) -> hypot_by(a, b, stop_gradient(abs(a) + abs(b) + 1e-30))
    hypot_by(a, b, s) -> s * sqrt((a / s) ** 2 + (b / s) ** 2)
    scaled_norm(x, **k) -> norm_by(x, stop_gradient(max(abs(x), **k) + 1e-30), **k)
    norm_by(x, s, **k) -> s * norm(x / s, **k)
    log1mexp(x) -> log(-expm1(x))
    log_gap(a, b) -> a + log1mexp(b - a)
    log_ndtr_gap(a, b) -> log_gap(log_ndtr(minimum(a, -b)), log_ndtr(minimum(b, -a)))
    expm1_over(x) -> {_over_x("expm1", 0.01, "1 + x / 2 + x**2 / 6 + x**3 / 24")}
    log1p_over(x) -> {_over_x("log1p", 0.01, "1 - x / 2 + x**2 / 3 - x**3 / 4 + x**4 / 5")}
    tanh_over(x) -> {_over_x("tanh", 0.02, "1 - x**2 / 3 + 2 * x**4 / 15")}
    sin_over(x) -> {_over_x("sin", 0.05, "1 - x**2 / 6 + x**4 / 120")}
"""

# For where there is no true value. Each row has the primitive at fault, and what it changes.
_CHOICE = "The function is singular here, even in exact arithmetic, so this guard is a choice. It"
_BELOW = f"{_CHOICE} changes the value and stops the gradient where the operand is below {{tiny}}."
_OF_SQUARES = f"{_CHOICE} holds its square at {{small}} or more, and stops the gradient below that."
_NEAR_ONE = f"{_CHOICE} changes the value and stops the gradient from {{gap}} inside -1 and 1."
_MASKED = f"{_CHOICE} gives equal weights to a row that is masked throughout."
_BY_ONE = f"{_CHOICE} divides by 1 where the divisor is 0."
_AT_ORIGIN = f"{_CHOICE} gives the origin an angle of 0."
_SATURATES = "The dtype ends at {most}. Beyond that, this guard saturates and stops the gradient."
GUARDS = [
    ("log", "log(x) -> log(maximum(x, {tiny}))", _BELOW),
    ("sqrt", "sqrt(x) -> sqrt(maximum(x, {tiny}))", _BELOW),
    ("rsqrt", "rsqrt(x) -> rsqrt(maximum(x, {tiny}))", _BELOW),
    ("pow", "x ** p -> maximum(x, {tiny}) ** p", _BELOW),
    ("sqrt", "norm(x, **k) -> sqrt(maximum(sum(x**2, **k), {small}))", _OF_SQUARES),
    ("sqrt", "std(x, **k) -> sqrt(maximum(var(x, **k), {small}))", _OF_SQUARES),
    ("div", "a / x -> a / where(x == 0, 1, x)", _BY_ONE),
    ("atan2", "arctan2(a, x) -> arctan2(a, where(hypot(a, x) == 0, 1, x))", _AT_ORIGIN),
    ("acos", "arccos(x) -> arccos(clip(x, {gap} - 1, 1 - {gap}))", _NEAR_ONE),
    ("asin", "arcsin(x) -> arcsin(clip(x, {gap} - 1, 1 - {gap}))", _NEAR_ONE),
    ("atanh", "arctanh(x) -> arctanh(clip(x, {gap} - 1, 1 - {gap}))", _NEAR_ONE),
    ("select_n", "where(m, x, -inf) -> where(m, x, -{huge})", _MASKED),
    ("select_n", "where(m, -inf, x) -> where(m, -{huge}, x)", _MASKED),
    ("convert_element_type", "moved(x, **k) -> moved(clip(x, -{most}, {most}), **k)", _SATURATES),
]

# How readily each operation fails or loses digits; any other counts 1. Lower totals come first.
RISKS = {
    "log": 40,
    **dict.fromkeys("exp softmax sigmoid tanh ndtr pdf pmf cdf sf gamma det cosh prod".split(), 30),
    "i0": 30,
    **dict.fromkeys("log_sigmoid log_ndtr logcdf logsf".split(), 25),
    "div": 20,
    **dict.fromkeys("sub pow cos erf norm log_softmax".split(), 10),
    **dict.fromkeys("square sqrt expm1 log1p sin".split(), 6),
}
