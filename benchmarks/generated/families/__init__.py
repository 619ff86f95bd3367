"""Each family is a function `(rng, dim) -> Model`, with the least and the greatest dimension."""

from benchmarks.generated.families import (
    gaussians,
    hierarchies,
    mixtures,
    products,
    rare_events,
    ridges,
    searches,
    warps,
)

FAMILIES = {
    "gaussian": (gaussians.correlated, 1, 30),
    "skewed": (products.skewed, 1, 30),
    "heavy_tailed": (products.heavy_tailed, 1, 30),
    "square_warp": (warps.square, 2, 30),
    "sine_warp": (warps.sine, 2, 30),
    "bounds": (gaussians.bounded, 1, 30),
    "wall": (gaussians.walled, 1, 30),
    "mixture": (mixtures.unequal, 1, 20),
    "wide_prior": (gaussians.under_wide_priors, 1, 30),
    "centred": (hierarchies.centred, 4, 30),
    "non_centred": (hierarchies.non_centred, 4, 30),
    "a_times_b": (ridges.product, 2, 12),
    "a_plus_b": (ridges.total, 2, 8),
    "kinks": (products.kinked, 1, 30),
    "period": (searches.period, 4, 8),
    "narrow_event": (searches.narrow_event, 2, 6),
    "rare_event": (rare_events.several_regions, 1, 30),
}
