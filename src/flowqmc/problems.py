"""Targets with known answers, for the demo, the tests and the benchmarks."""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from numpy.typing import NDArray
from scipy.linalg import block_diag

Floats = NDArray[np.float64]

_LOG_2PI = math.log(2 * math.pi)


@dataclasses.dataclass(frozen=True, eq=False)
class Problem:
    """A density on R^dim with exact draws, moments and evidence."""

    log_pdf: Callable[[jax.Array], jax.Array] = dataclasses.field(repr=False)
    sampler: Callable[[np.random.Generator, int], Floats] = dataclasses.field(repr=False)
    mean: Floats = dataclasses.field(repr=False)
    covariance: Floats = dataclasses.field(repr=False)
    log_evidence: float = 0.0
    name: str = ""

    @property
    def dim(self) -> int:
        return len(self.mean)

    @property
    def second_moment(self) -> Floats:
        """E[x²], coordinate by coordinate."""
        return np.diag(self.covariance) + self.mean**2

    def log_density(self, x: ArrayLike) -> jax.Array:
        """Return the log density at one point. It integrates to exp(`log_evidence`)."""
        return self.log_pdf(jnp.asarray(x))

    def draw(self, n: int, seed: int = 0) -> Floats:
        """Return independent, exact draws of shape (n, dim)."""
        return self.sampler(np.random.default_rng(seed), n)


def get_problem(name: str) -> Problem:
    """Build the problem of this name, one of `PROBLEM_NAMES`."""
    if name not in _BUILDERS:
        raise ValueError(f"Unknown problem {name!r}; choose from {', '.join(PROBLEM_NAMES)}.")
    return dataclasses.replace(_BUILDERS[name](), name=name)


def _constant(array: NDArray[np.floating]) -> jax.Array:
    # JAX remembers the precision in which it first traced an array; a copy has no such history.
    return jnp.asarray(array.copy())


def _apply(matrix: NDArray[np.floating], x: jax.Array) -> jax.Array:
    # On the CPU, JAX 0.10.2 miscompiles a sum over `matrix @ x` under vmap for some batch sizes.
    return x @ _constant(matrix.T)


def _log_normal(x: jax.Array, mean: ArrayLike, variance: float) -> jax.Array:
    return -0.5 * ((x - mean) ** 2 / variance + math.log(variance) + _LOG_2PI)


def _mixture(means: Floats, covariances: Floats) -> Problem:
    """Gaussians of equal weight."""
    count, dim = means.shape
    factors = np.linalg.cholesky(covariances)
    whiteners = np.linalg.inv(factors)
    log_scales = np.linalg.slogdet(whiteners).logabsdet - 0.5 * dim * _LOG_2PI - math.log(count)

    def log_pdf(x: jax.Array) -> jax.Array:
        z = jnp.sum(_constant(whiteners) * (x[None] - _constant(means))[:, None], axis=2)
        return jax.nn.logsumexp(_constant(log_scales) - 0.5 * jnp.sum(z**2, axis=1))

    def sampler(rng: np.random.Generator, n: int) -> Floats:
        k = rng.integers(count, size=n)
        return means[k] + np.einsum("nij,nj->ni", factors[k], rng.standard_normal((n, dim)))

    spread = np.cov(means, rowvar=False, bias=True)
    return Problem(log_pdf, sampler, means.mean(axis=0), covariances.mean(axis=0) + spread)


def _normal(dim: int, variance: float) -> Problem:
    return Problem(
        lambda x: jnp.sum(_log_normal(x, 0.0, variance)),
        lambda rng, n: rng.normal(0.0, math.sqrt(variance), (n, dim)),
        np.zeros(dim),
        variance * np.eye(dim),
    )


def _parabola(centre: float, variance: float, bend: float, offset: float, noise: float) -> Problem:
    """a ~ N(centre, variance) and b ~ N(bend a² + offset, variance `noise`)."""

    def log_pdf(x: jax.Array) -> jax.Array:
        a, b = x
        return _log_normal(a, centre, variance) + _log_normal(b, bend * a**2 + offset, noise)

    def sampler(rng: np.random.Generator, n: int) -> Floats:
        a = rng.normal(centre, math.sqrt(variance), n)
        return np.column_stack([a, rng.normal(bend * a**2 + offset, math.sqrt(noise))])

    mean = np.array([centre, bend * (centre**2 + variance) + offset])
    cross = 2 * bend * centre * variance
    b_variance = 2 * bend**2 * variance * (variance + 2 * centre**2) + noise
    return Problem(log_pdf, sampler, mean, np.array([[variance, cross], [cross, b_variance]]))


def _independent(*parts: Problem) -> Problem:
    """The parts side by side."""
    cuts = np.cumsum([part.dim for part in parts[:-1]]).tolist()

    def log_pdf(x: jax.Array) -> jax.Array:
        pieces = zip(parts, jnp.split(x, cuts), strict=True)
        return sum((part.log_pdf(piece) for part, piece in pieces), start=jnp.zeros((), x.dtype))

    return Problem(
        log_pdf,
        lambda rng, n: np.hstack([part.sampler(rng, n) for part in parts]),
        np.concatenate([part.mean for part in parts]),
        np.asarray(block_diag(*(part.covariance for part in parts))),
        sum(part.log_evidence for part in parts),
    )


def _turned(base: Problem, seed: int, scales: Floats | float = 1.0) -> Problem:
    """`base` under a uniformly random orthogonal map, with each coordinate then scaled."""
    q, r = np.linalg.qr(np.random.default_rng(seed).standard_normal((base.dim, base.dim)))
    rotation = q * np.sign(np.diag(r))
    scales = np.full(base.dim, scales)
    matrix, inverse = scales[:, None] * rotation, rotation.T / scales
    log_det = float(np.log(scales).sum())
    return Problem(
        lambda x: base.log_pdf(_apply(inverse, x)) - log_det,
        lambda rng, n: base.sampler(rng, n) @ matrix.T,
        matrix @ base.mean,
        matrix @ base.covariance @ matrix.T,
        base.log_evidence,
    )


def _banana() -> Problem:
    return _parabola(centre=0.0, variance=1.0, bend=0.3, offset=-1.0, noise=0.5)


def _rosenbrock() -> Problem:
    pair = _parabola(centre=1.0, variance=0.5, bend=1.0, offset=0.0, noise=1 / 200)
    return _turned(_independent(*[pair] * 5), seed=3)


def _corners(cross: float) -> Problem:
    """Gaussians at (±2, ±2), each with variances 1/2 and the covariance `cross`."""
    means = np.array([[2.0, 2.0], [2.0, -2.0], [-2.0, 2.0], [-2.0, -2.0]])
    return _mixture(means, np.tile([[0.5, cross], [cross, 0.5]], (4, 1, 1)))


def _mixture30() -> Problem:
    return _independent(_corners(cross=0.0), _normal(28, variance=0.5))


def _mixture2_components(first_divisor: float = 16.0) -> tuple[Floats, Floats]:
    means = np.array([[1.0, 1.0], [2.0, 3.6], [3.3, 2.8], [1.1, 2.9]])
    shapes = [
        [[2, 0.6], [0.6, 1]],
        [[2, -0.4], [-0.4, 2]],
        [[3, 0.8], [0.8, 2]],
        [[3, 0], [0, 0.5]],
    ]
    return means, np.array(shapes) / np.array([first_divisor, 16, 16, 16])[:, None, None]


def _warped(height: float = 0.4, frequency: float = 1.5) -> Problem:
    """mixture2 with height · sin(frequency · x₁) added to x₂, which preserves volume."""
    means, covariances = _mixture2_components()
    base = _mixture(means, covariances)

    def log_pdf(x: jax.Array) -> jax.Array:
        return base.log_pdf(jnp.stack([x[0], x[1] - height * jnp.sin(frequency * x[0])]))

    def sampler(rng: np.random.Generator, n: int) -> Floats:
        x = base.sampler(rng, n)
        x[:, 1] += height * np.sin(frequency * x[:, 0])
        return x

    def characteristic(t: float) -> NDArray[np.complex128]:
        return np.exp(1j * t * means[:, 0] - 0.5 * t**2 * covariances[:, 0, 0])

    # For a Gaussian, E[x exp(i t x₁)] = (mean + i t Cov[x, x₁]) E[exp(i t x₁)].
    phi = characteristic(frequency)
    tilted = (means + 1j * frequency * covariances[:, 0]) * phi[:, None]
    wave_mean = height * phi.imag.mean()
    wave_square = height**2 * (1 - characteristic(2 * frequency).real.mean()) / 2
    cross = height * tilted.imag.mean(axis=0) - wave_mean * base.mean
    added = np.array([[0.0, cross[0]], [cross[0], 2 * cross[1] + wave_square - wave_mean**2]])
    return Problem(log_pdf, sampler, base.mean + np.array([0, wave_mean]), base.covariance + added)


def _funnel(dim: int = 10, variance: float = 9.0) -> Problem:
    """Neal's funnel: v ~ N(0, variance) comes first, and the rest are N(0, variance e^v)."""

    def log_pdf(x: jax.Array) -> jax.Array:
        v = x[0]
        rest = _log_normal(x[1:] * jnp.exp(-v / 2), 0.0, 1.0) - v / 2
        return _log_normal(v, 0.0, variance) + jnp.sum(rest)

    def sampler(rng: np.random.Generator, n: int) -> Floats:
        v = rng.normal(0.0, math.sqrt(variance), (n, 1))
        return np.hstack([v, np.exp(v / 2) * rng.standard_normal((n, dim - 1))])

    variances = [variance] + [math.exp(variance / 2)] * (dim - 1)
    return Problem(log_pdf, sampler, np.zeros(dim), np.diag(variances))


def _student(dim: int = 5, dof: float = 3.0, correlation: float = 0.9) -> Problem:
    shape = correlation + (1 - correlation) * np.eye(dim)
    factor = np.linalg.cholesky(shape)
    whitener = np.linalg.inv(factor)
    log_scale = math.lgamma((dof + dim) / 2) - math.lgamma(dof / 2)
    log_scale -= 0.5 * dim * math.log(dof * math.pi) + float(np.log(np.diag(factor)).sum())

    def log_pdf(x: jax.Array) -> jax.Array:
        z = _apply(whitener, x)
        return log_scale - 0.5 * (dof + dim) * jnp.log1p(jnp.sum(z**2) / dof)

    def sampler(rng: np.random.Generator, n: int) -> Floats:
        return rng.standard_normal((n, dim)) @ factor.T / np.sqrt(rng.chisquare(dof, (n, 1)) / dof)

    return Problem(log_pdf, sampler, np.zeros(dim), shape * dof / (dof - 2))


def _shells(dim: int, radius: float = 2.0, width: float = 0.1, offset: float = 3.5) -> Problem:
    """The sum of N(|x - c|; radius, width²) over two centres c, which is not normalised."""
    centres = np.outer([offset, -offset], np.eye(dim)[0])

    def log_pdf(x: jax.Array) -> jax.Array:
        distances = jnp.linalg.norm(x[None] - _constant(centres), axis=1)
        return jax.nn.logsumexp(_log_normal(distances, radius, width**2))

    def sampler(rng: np.random.Generator, n: int) -> Floats:
        # The distance has density ∝ r^(dim-1) N(r). Bounding log r by its tangent at `radius`
        # gives a shifted normal as the envelope.
        distances = np.empty(0)
        while len(distances) < n:
            r = rng.normal(radius + (dim - 1) * width**2 / radius, width, n)
            chance = (r / radius * np.exp(1 - r / radius)) ** (dim - 1)
            distances = np.concatenate([distances, r[rng.random(n) < chance]])
        directions = rng.standard_normal((n, dim))
        directions /= np.linalg.norm(directions, axis=1, keepdims=True)
        return centres[rng.integers(2, size=n)] + distances[:n, None] * directions

    # Gauss–Hermite is exact for these polynomials, and r < 0 lies 20 widths away.
    nodes, weights = np.polynomial.hermite_e.hermegauss(dim + 1)
    r = radius + width * nodes
    masses = weights / weights.sum() * r ** (dim - 1)
    sphere_area = 2 * math.pi ** (dim / 2) / math.gamma(dim / 2)
    covariance = np.average(r**2, weights=masses) / dim * np.eye(dim) + centres.T @ centres / 2
    log_evidence = math.log(2 * sphere_area * masses.sum())
    return Problem(log_pdf, sampler, np.zeros(dim), covariance, log_evidence)


_BUILDERS: dict[str, Callable[[], Problem]] = {
    "banana": _banana,
    "square": lambda: _corners(cross=0.1),
    "mixture2": lambda: _mixture(*_mixture2_components()),
    "needle": lambda: _mixture(*_mixture2_components(first_divisor=1600.0)),
    "mixture30": _mixture30,
    "warped": _warped,
    "bananas10": lambda: _turned(_independent(*[_banana()] * 5), seed=1),
    "turned30": lambda: _turned(_mixture30(), seed=2, scales=np.logspace(-2, 2, 30)),
    "funnel": _funnel,
    "rosenbrock": _rosenbrock,
    "student": _student,
    "shells2": lambda: _shells(2),
    "shells10": lambda: _shells(10),
}
PROBLEM_NAMES = tuple(_BUILDERS)
