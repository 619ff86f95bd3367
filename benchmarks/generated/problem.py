"""A model, placed at random and paired with an integrand, as a user would hand it to flowqmc."""

import zlib
from dataclasses import dataclass

import numpy as np

from benchmarks.generated import integrands
from benchmarks.generated.draws import log_uniform_integer
from benchmarks.generated.families import FAMILIES
from benchmarks.generated.model import Model
from benchmarks.generated.multilevel import MULTILEVEL_FAMILIES, generate_multilevel
from benchmarks.generated.placement import Placement

DIALECTS = ("jax", "numpy")
RTOL_FOR_TOL = {1e-2: 2e-2, 1e-3: 1e-2}  # for rare events


def generate(family, seed, dim=None):
    """The seed picks the dimension, unless that is given, the dialect and the kind of f."""
    if family in MULTILEVEL_FAMILIES:
        return generate_multilevel(family, seed, dim)
    build, *dims = FAMILIES[family]
    salt = zlib.crc32(family.encode())
    rng = np.random.default_rng([salt, seed])
    drawn_dim = log_uniform_integer(rng, *dims)
    model = build(rng, dim or drawn_dim)
    placement = Placement.draw(rng, model)
    integrand = integrands.draw(rng, model, placement)
    return Problem(model, placement, integrand, DIALECTS[(salt + seed) % 2])


@dataclass(frozen=True)
class Problem:
    """`fq.integrate(problem.target(), problem.f, **problem.settings(tol))` estimates `mean`."""

    model: Model
    placement: Placement
    integrand: integrands.Integrand
    dialect: str

    scored = slice(None)  # the outputs whose means are known

    @property
    def dim(self):
        return self.model.dim

    @property
    def description(self):
        return f"{self.model.description}; {self.dim}-D, {self.dialect}, f: {self.integrand.kind}"

    @property
    def mean(self):
        """Always a vector, as the output of `f` is."""
        return self.integrand.mean

    @property
    def log_evidence(self):
        # Priors stay normalised when they are moved; a bare density does not.
        stretch = self.placement.log_determinant if self.model.priors is None else 0.0
        return float(self.model.truth.log_evidence + stretch)

    @property
    def f(self):
        """None where the default of `integrate` is meant. JAX can trace it in either dialect."""
        is_default = self.integrand.kind == "point" and self.model.priors is None
        return None if is_default else self._f

    @property
    def priors(self):
        """By name, or None."""
        if self.model.priors is None:
            return None
        moves = zip(self.model.priors, self.placement.shift, self._units, strict=True)
        return {f"x{k}": prior.moved(shift, unit) for k, (prior, shift, unit) in enumerate(moves)}

    @property
    def bounds(self):
        if self.model.bounds is None:
            return None
        return self.placement.shift[:, None] + self._units[:, None] * self.model.bounds

    def settings(self, tol):
        return {"tol": tol} if self.model.event is None else {"rtol": RTOL_FOR_TOL.get(tol, tol)}

    def target(self):
        import flowqmc as fq

        in_numpy = self.dialect == "numpy"
        function = self.in_numpy if in_numpy else self.in_jax
        if self.priors is None:
            return fq.Target(function, self.dim, bounds=self.bounds, vectorized=in_numpy)
        priors = {k: p.in_scipy() if in_numpy else p.in_numpyro() for k, p in self.priors.items()}
        return fq.Target.from_prior(priors, function, vectorized=in_numpy)

    def in_numpy(self, points):
        """The log density, or with priors the log likelihood. JAX cannot trace it."""
        with np.errstate(all="ignore"):
            return self.model.log_density(self.placement.natural(self._vector(points, np)), np)

    def in_jax(self, point):
        import jax.numpy as jnp

        return self.model.log_density(self.placement.natural(self._vector(point, jnp)), jnp)

    def _f(self, point):
        array = point["x0"] if isinstance(point, dict) else point
        xp = np if isinstance(array, float) else array.__array_namespace__()
        return self.integrand.function(self._vector(point, xp), xp)

    def _vector(self, point, xp):
        if isinstance(point, dict):
            return xp.stack([point[f"x{k}"] for k in range(self.dim)], axis=-1)
        return xp.asarray(point)

    @property
    def _units(self):
        return np.diag(self.placement.matrix)
