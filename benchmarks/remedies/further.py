"""Forty more unstable functions, for `benchmarks.remedies`.

Another model wrote them, with no sight of jfuzz. Each takes one vector.
"""

import jax
import jax.numpy as jnp

from benchmarks.remedies import adding_to

CASES = {}
case = adding_to(CASES)


@case(-50, 50, (-1, 1))
def info_nce_loss(x):
    temperature = 0.07
    scores = jnp.exp(x / temperature)
    positive, negatives = scores[0], scores[1:]
    return -jnp.log(positive / (positive + negatives.sum()))


@case(-100, 100, (-4, 4))
def binary_cross_entropy(x):
    labels = jnp.array([1.0, 0.0, 0.0, 1.0])
    p = jax.nn.sigmoid(x)
    return -jnp.mean(labels * jnp.log(p) + (1 - labels) * jnp.log(1 - p))


@case(-200, 200, (-3, 3))
def policy_entropy(x):
    probs = jax.nn.softmax(x)
    return -jnp.sum(probs * jnp.log(probs))


@case(-30, 30, (-2, 2))
def squashed_gaussian_log_prob(x):
    action = jnp.tanh(x)
    log_prob = jax.scipy.stats.norm.logpdf(x, 0.0, 1.5)
    return jnp.sum(log_prob - jnp.log(1 - action**2))


@case(-100, 100, (-3, 3))
def gaussian_mixture_nll(x):
    weights = jnp.array([0.3, 0.7])
    means, sigma = jnp.array([-1.0, 2.0]), 0.8
    z = (x[:, None] - means) / sigma
    density = jnp.exp(-0.5 * z**2) / (sigma * jnp.sqrt(2 * jnp.pi))
    return -jnp.sum(jnp.log(density @ weights))


@case(-40, 40, (-2, 2))
def inverse_mills_ratio(x):
    return jax.scipy.stats.norm.pdf(x) / jax.scipy.stats.norm.cdf(x)


@case(0, 200, (1, 10))
def poisson_pmf(x):
    rate = 12.0
    factorial = jnp.exp(jax.scipy.special.gammaln(x + 1))
    return rate**x * jnp.exp(-rate) / factorial


@case(0.1, 500, (0.5, 5))
def dirichlet_log_normalizer(x):
    beta = jnp.prod(jax.scipy.special.gamma(x)) / jax.scipy.special.gamma(x.sum())
    return jnp.log(beta)


@case(0, 500, (0.1, 10))
def von_mises_log_likelihood(x):
    angles = jnp.array([0.1, -0.4, 0.25, 1.0])
    log_normalizer = jnp.log(2 * jnp.pi * jax.scipy.special.i0(x))
    return jnp.sum(x * jnp.cos(angles) - log_normalizer)


@case(1e-3, 500, (0.1, 5))
def inverse_softplus(x):
    return jnp.log(jnp.exp(x) - 1)


@case(-300, 0, (-5, 0))
def effective_sample_size(x):
    weights = jnp.exp(x)
    return jnp.sum(weights) ** 2 / jnp.sum(weights**2)


@case(1e-8, 1e6, (0.5, 3))
def gaussian_differential_entropy(x):
    variances = x**2
    cov = jnp.diag(variances)
    return 0.5 * jnp.log(jnp.linalg.det(2 * jnp.pi * jnp.e * cov))


@case(-100, 50, (-80, -60))
def hodgkin_huxley_sodium_activation(x):
    alpha = 0.1 * (x + 40) / (1 - jnp.exp(-(x + 40) / 10))
    beta = 4 * jnp.exp(-(x + 65) / 18)
    return alpha / (alpha + beta)


@case(1e-3, 300, (0.5, 5))
def einstein_heat_capacity(x):
    gas_constant = 8.314
    boltzmann = jnp.exp(x)
    return 3 * gas_constant * x**2 * boltzmann / (boltzmann - 1) ** 2


@case(-20, 20, (0.5, 3))
def single_slit_intensity(x):
    width_over_wavelength = 2.5
    phase = jnp.pi * width_over_wavelength * jnp.sin(0.05 * x)
    return (jnp.sin(phase) / phase) ** 2


@case(0, 0.25, (0.02, 0.1))
def mortgage_payment(x):
    principal, months = 250000.0, 360
    rate = x / 12
    growth = (1 + rate) ** months
    return principal * rate * growth / (growth - 1)


@case(-3, 3, (0.3, 2))
def box_cox_transform(x):
    data = jnp.array([0.5, 1.7, 4.0, 12.0])
    return (data**x - 1) / x


@case(-500, 500, (-3, 3))
def log_cosh_loss(x):
    targets = jnp.array([0.5, -1.0, 2.0, 0.0])
    return jnp.mean(jnp.log(jnp.cosh(x - targets)))


@case(0, 1, (0.1, 0.9))
def kl_to_reference(x):
    reference = jnp.array([0.1, 0.2, 0.3, 0.4])
    p = x / (x.sum() + 1e-8)
    return jnp.sum(p * jnp.log(p / reference))


@case(0.01, 10, (0.5, 3))
def angle_between_vectors(x):
    u, v = x[:2], x[2:]
    cosine = jnp.dot(u, v) / (jnp.linalg.norm(u) * jnp.linalg.norm(v))
    return jnp.degrees(jnp.arccos(cosine))


@case(-1, 1, (0.1, 1))
def power_spectrum_db(x):
    spectrum = jnp.fft.rfft(x)
    power = spectrum.real**2 + spectrum.imag**2
    return 10 * jnp.log10(power)


@case(-5, 5, (0.5, 3))
def lennard_jones_pair(x):
    epsilon, sigma = 0.25, 1.0
    r2 = jnp.sum((x[:2] - x[2:]) ** 2)
    s6 = (sigma**2 / r2) ** 3
    return 4 * epsilon * (s6**2 - s6)


@case(-10, 10, (-2, 2), "non_finite_grad")
def contrastive_pair_loss(x):
    anchor, other = x[:2], x[2:]
    distance = jnp.linalg.norm(anchor - other)
    return 0.5 * distance**2 + 0.5 * jax.nn.relu(1.0 - distance) ** 2


@case(0, 1, (0.05, 1), "non_finite_grad")
def linear_to_srgb(x):
    low = 12.92 * x
    high = 1.055 * x ** (1 / 2.4) - 0.055
    return jnp.where(x <= 0.0031308, low, high)


@case(-200, 200, (-3, 3), "non_finite_grad")
def linear_attention_feature_map(x):
    features = jnp.where(x > 0, x + 1, jnp.exp(x))
    return features / (features.sum() + 1e-6)


@case(-100, 100, (-2, 2), "non_finite_grad")
def normalize_advantages(x):
    return (x - x.mean()) / (x.std() + 1e-8)


@case(-10, 10, (-2, 2), "non_finite_grad")
def matern32_kernel(x):
    lengthscale = 1.3
    diff = x[:, None] - jnp.array([-1.0, 0.0, 1.0])
    r = jnp.sqrt(3 * diff**2) / lengthscale
    return (1 + r) * jnp.exp(-r)


@case(-40, 40, (-1, 1), "non_finite_grad")
def fermi_dirac_occupation(x):
    chemical_potential, kt = 0.2, 0.1
    return 1 / (jnp.exp((x - chemical_potential) / kt) + 1)


@case(-3, 3, (0.2, 1.5), "non_finite_grad")
def axis_angle_to_quaternion(x):
    rotation = x[:3] * x[3]
    angle = jnp.sqrt(jnp.sum(rotation**2))
    scale = jnp.where(angle < 1e-6, 0.5, jnp.sin(angle / 2) / angle)
    return jnp.append(jnp.cos(angle / 2), scale * rotation)


@case(-1, 1, (0.1, 1), "non_finite_grad")
def compressed_magnitude_loss(x):
    target = jnp.array([0.8, 0.3])
    real, imag = x[:2], x[2:]
    magnitude = jnp.sqrt(real**2 + imag**2)
    return jnp.mean((magnitude**0.3 - target**0.3) ** 2)


@case(-1e4, 1e4, (-3, 3), "precision")
def batch_variance(x):
    mean = jnp.mean(x)
    mean_square = jnp.mean(x**2)
    return mean_square - mean**2


@case(1e-4, 1e4, (0.5, 3), "precision")
def weak_acid_concentration(x):
    ka, total = x[0], x[1]
    discriminant = ka**2 + 4 * ka * total
    return (-ka + jnp.sqrt(discriminant)) / 2


@case(0, 1e3, (0.1, 5), "precision")
def volume_rendering_weights(x):
    optical_depth = x * 0.05
    alpha = 1 - jnp.exp(-optical_depth)
    transmittance = jnp.cumprod(jnp.concatenate([jnp.ones(1), 1 - alpha[:-1]]))
    return alpha * transmittance


@case(0, 0.99, (0.1, 0.8), "precision")
def relativistic_kinetic_energy(x):
    rest_energy = 938.272
    gamma = 1 / jnp.sqrt(1 - x**2)
    return (gamma - 1) * rest_energy


@case(-12, 12, (-2, 2), "precision")
def two_sided_p_value(x):
    return 2 * (1 - jax.scipy.stats.norm.cdf(jnp.abs(x)))


@case(0, 1, (0.05, 0.5), "precision")
def portfolio_default_probability(x):
    survival = jnp.prod(1 - x)
    return 1 - survival


@case(-1e4, 1e4, (-2, 2), "precision")
def expanded_squared_distance(x):
    a, b = x[:2], x[2:]
    return jnp.maximum(jnp.sum(a**2) + jnp.sum(b**2) - 2 * jnp.dot(a, b), 0.0)


@case(-3, 3, (0.3, 1.5), "precision")
def vae_kl_divergence(x):
    mu, log_var = x[:2], x[2:]
    return -0.5 * jnp.sum(1 + log_var - mu**2 - jnp.exp(log_var))


@case(0, 3.14, (0.3, 2), "precision")
def spotlight_solid_angle(x):
    return 2 * jnp.pi * (1 - jnp.cos(x))


@case(-80, 80, (-3, 3), "precision")
def pairwise_ranking_loss(x):
    margin = x[:2] - x[2:]
    return jnp.mean(jnp.log(1 + jnp.exp(-0.5 * margin)))
