"""Forty unstable functions from statistics, learning and physics, for `benchmarks.remedies`.

A model wrote them before it had seen or designed the table of rewrites. Each takes one vector.
"""

import jax
import jax.numpy as jnp
from jax.scipy import special, stats

from benchmarks.remedies import adding_to

CASES = {}
case = adding_to(CASES)
LABELS = jnp.array([1.0, 0.0, 0.0, 1.0])
WEIGHTS = jnp.array([0.1, 0.2, 0.3, 0.4])


@case(-200, 200)
def mixture_log_density(x):
    densities = WEIGHTS * jnp.exp(-0.5 * x**2)
    return jnp.log(jnp.sum(densities))


@case(-120, 120)
def logistic_loss(margin):
    return jnp.mean(jnp.log(1 + jnp.exp(-margin)))


@case(-60, 60)
def binary_cross_entropy(logits):
    p = 1 / (1 + jnp.exp(-logits))
    return -jnp.mean(LABELS * jnp.log(p) + (1 - LABELS) * jnp.log(1 - p))


@case(-60, 60)
def focal_loss(logits):
    p = jax.nn.sigmoid(logits)
    return -jnp.sum(p**2 * jnp.log(1.0 - p))


@case(-100, 100)
def policy_entropy(logits):
    probs = jax.nn.softmax(logits)
    return -jnp.sum(probs * jnp.log(probs))


@case(-100, 100)
def token_nll(logits):
    probs = jax.nn.softmax(logits.reshape(2, 2), axis=-1)
    picked = probs[jnp.arange(2), jnp.array([1, 0])]
    return -jnp.log(picked).mean()


@case(-10, 10)
def contrastive_loss(similarity):
    scores = jnp.exp(similarity / 0.07)
    return -jnp.log(scores[0] / scores.sum())


@case(-100, 100)
def distillation_loss(logits):
    student = jax.nn.softmax(logits / 0.5)
    return jnp.sum(WEIGHTS * jnp.log(WEIGHTS / student))


@case(-150, 150)
def boltzmann_weights(energy):
    weights = jnp.exp(-energy)
    partition = jnp.sum(weights, axis=-1, keepdims=True)
    return weights / partition


@case(-120, 120)
def win_probability(skill):
    a, b = jnp.exp(skill[:2]), jnp.exp(skill[2:])
    return a / (a + b)


@case(-120, 120)
def handmade_tanh(x):
    return (jnp.exp(x) - jnp.exp(-x)) / (jnp.exp(x) + jnp.exp(-x))


@case(-120, 120)
def log_cosh_loss(residual):
    return jnp.mean(jnp.log(jnp.cosh(residual)))


@case(-30, 30)
def squashed_log_det(u):
    action = jnp.tanh(u)
    return jnp.sum(jnp.log(1 - action**2))


@case(1e-3, 200, usual=(0.5, 3))
def inverse_softplus(scale):
    return jnp.log(jnp.exp(scale) - 1)


@case(-30, 30)
def probit_log_likelihood(z):
    return jnp.sum(jnp.log(stats.norm.cdf(z)))


@case(-30, 30)
def censored_log_likelihood(z):
    survival = 1 - stats.norm.cdf(z)
    return jnp.log(survival).sum()


@case(-25, 25)
def inverse_mills_ratio(z):
    return stats.norm.pdf(z) / stats.norm.cdf(z)


@case(-40, 40)
def discretized_logistic(x):
    upper = jax.nn.sigmoid(x + 0.5)
    lower = jax.nn.sigmoid(x - 0.5)
    return jnp.log(upper - lower)


@case(1e-15, 1, usual=(0.1, 0.9))
def sequence_log_probability(probs):
    return jnp.log(jnp.prod(probs))


@case(0.1, 60, usual=(0.5, 4))
def log_beta_function(c):
    a, b = c[:2], c[2:]
    return jnp.log(special.gamma(a) * special.gamma(b) / special.gamma(a + b))


@case(-1e25, 1e25)
def distance_from_origin(point):
    return jnp.sqrt(point[0] ** 2 + point[1] ** 2)


@case(0, 1000, usual=(0, 1000))
def standard_deviation(x):
    mean = x.mean()
    variance = (x * x).mean() - mean * mean
    return jnp.sqrt(variance)


@case(-5, 5)
def unit_vector(v):
    return v / jnp.linalg.norm(v)


@case(-5, 5)
def sinc_kernel(t):
    return jnp.sin(t) / t


@case(-3, 3)
def rodrigues_coefficient(theta):
    return (1 - jnp.cos(theta)) / theta**2


@case(-80, 40, usual=(-70, -60))
def sodium_opening_rate(v):
    return 0.1 * (v + 40) / (1 - jnp.exp(-(v + 40) / 10))


@case(-2, 2)
def box_cox(power):
    return (3.0**power - 1) / power


@case(0, 1, usual=(0.1, 0.9))
def shannon_entropy(p):
    return -jnp.sum(p * jnp.log(p))


@case(-1e6, 1e6)
def inverse_sinh(x):
    return jnp.log(x + jnp.sqrt(x**2 + 1))


@case(-1000, 1000)
def quantize_activations(x):
    return (x * 2.0).astype(jnp.float8_e4m3fn).astype(jnp.float32) / 2.0


@case(-120, 120, fault="non_finite_grad")
def swish(x):
    return jnp.sum(x / (1 + jnp.exp(-x)))


@case(-120, 120, fault="non_finite_grad")
def handmade_elu(x):
    return jnp.sum(jnp.where(x > 0, x, jnp.exp(x) - 1))


@case(-3, 3, fault="non_finite_grad")
def spring_energy(ends):
    length = jnp.sqrt(jnp.sum((ends[:2] - ends[2:]) ** 2))
    return (length - 1.0) ** 2


@case(-120, 120, fault="non_finite_grad")
def mish(x):
    return jnp.sum(x * jnp.tanh(jnp.log1p(jnp.exp(x))))


@case(1e-9, 1, usual=(0.1, 0.9), fault="precision")
def log_return(rate):
    return jnp.log(1 + rate)


@case(1e-9, 5, usual=(0.5, 3), fault="precision")
def opacity(density):
    return 1.0 - jnp.exp(-density * 0.01)


@case(1, 1e7, usual=(1, 5), fault="precision")
def root_step(n):
    return jnp.sqrt(n + 1) - jnp.sqrt(n)


@case(3, 1e4, usual=(3, 6), fault="precision")
def smaller_root(b):
    discriminant = b * b - 4.0
    return (-b + jnp.sqrt(discriminant)) / 2


@case(0, 8, usual=(0, 1), fault="precision")
def two_sided_p_value(z):
    return 1 - special.erf(z / jnp.sqrt(2.0))


@case(1e-9, 0.5, usual=(0.1, 0.4), fault="precision")
def chance_of_any_failure(p):
    return 1 - (1 - p) ** 100
