"""Priors of one parameter, in a form that SciPy or NumPyro can be given."""

from dataclasses import dataclass

from scipy import stats

# The arguments are NumPyro's, and each is in the units of the parameter.
_SCIPY = {
    "Normal": stats.norm,
    "Uniform": lambda lower, upper: stats.uniform(lower, upper - lower),
    "LogUniform": stats.loguniform,
    "HalfNormal": lambda scale: stats.halfnorm(scale=scale),
    "HalfCauchy": lambda scale: stats.halfcauchy(scale=scale),
}


@dataclass(frozen=True)
class Prior:
    kind: str
    arguments: tuple[float, ...]

    @property
    def can_shift(self):
        return self.kind in ("Normal", "Uniform")

    def moved(self, shift, scale):
        """The prior of shift + scale·z."""
        shifts = (shift, 0.0) if self.kind == "Normal" else (shift,) * len(self.arguments)
        pairs = zip(shifts, self.arguments, strict=True)
        return Prior(self.kind, tuple(float(s + scale * argument) for s, argument in pairs))

    def in_scipy(self):
        return _SCIPY[self.kind](*self.arguments)

    def in_numpyro(self):
        import jax
        from numpyro import distributions

        with jax.enable_x64(True):  # or the arguments are rounded, and the truth with them
            return getattr(distributions, self.kind)(*self.arguments)


def normal(mean, sd):
    return Prior("Normal", (mean, sd))


def uniform(lower, upper):
    return Prior("Uniform", (lower, upper))
