"""Search for the generating vector of the package's embedded lattice, and write its table.

    python -m benchmarks.lattice_search

The figure of merit of the lattice {k z / 2^m} is its squared worst-case error in the Korobov space
of smoothness α with product weights γ,

    P_α = -1 + mean over k of Π_j (1 + γ_j ω_α({k z_j / 2^m})),
    ω_α(x) = Σ_{h≠0} e^(2πihx) / |h|^α.

The odd residues modulo 2^m are ±5^i and ω is even, so P_α for every choice of the next component
is one circular correlation for each level m (Cools, Kuo and Nuyens, 2006). A candidate is judged
by its *regret* at each level: the log of its P_α over the best at that level, divided by α, which
is about the log of the factor by which its Zaremba index falls short.

1. Smooth integrands in few dimensions see only the leading components and their low bits. A beam
   search picks those jointly, with α = 4 and equal weights.
2. A component-by-component search with α = 2 and γ_j = 1/j² fills in the rest, to 2^20 points.
3. The bits above are random. Were they zero, further points would remove no short dual vector.
"""

import argparse
from pathlib import Path

import numpy as np
from scipy import fft

from flowqmc import points

DIMENSION = 256
MIN_LEVEL = 6
MAX_LEVEL = 20
LEADING_DIMENSION = 6
LEADING_MAX_LEVEL = 14  # P_4 in two dimensions sinks into round-off above this
BEAM_WIDTH = 2048

KERNELS = {
    2: lambda x: 2 * np.pi**2 * (1 / 6 - x * (1 - x)),
    4: lambda x: 2 * np.pi**4 / 3 * (1 / 30 - (x * (1 - x)) ** 2),
}


def powers_of_five(level):
    """Return 5^i modulo 2^level: one of each pair ±k of odd residues."""
    powers = np.cumprod(np.r_[1, np.full(2 ** max(level - 2, 0) - 1, 5)].astype(np.uint64))
    return (powers % np.uint64(2**level)).astype(np.int64)


class Criterion:
    """P_α at each level, for components that are given by their exponents: z_j = 5^(i_j).

    Level m adds the points k z / 2^m with k odd. `products` holds, for each level, the product
    over the components so far at those points, in the order of `powers_of_five`.
    """

    def __init__(self, smoothness, max_level):
        self.smoothness = smoothness
        self.kernels = [KERNELS[smoothness](powers_of_five(m) / 2**m) for m in range(max_level + 1)]
        self.spectra = [fft.rfft(kernel) for kernel in self.kernels]

    def products(self, exponents, weight):
        """Return the products of a vector whose components have one weight."""
        products = [np.ones_like(kernel) for kernel in self.kernels]
        for exponent in exponents:
            products = self.append(products, exponent, weight)
        return products

    def append(self, products, exponent, weight):
        """Return the products with one more component."""
        return [
            product * (1 + weight * np.roll(kernel, -exponent))
            for product, kernel in zip(products, self.kernels, strict=True)
        ]

    def log_errors(self, products, weight):
        """Return log P_α / α for each level from `MIN_LEVEL` and each next exponent.

        Rows are as long as their level has candidates; exponents wrap around at that length.
        """
        rows, total = [], np.zeros(1)
        for level, (product, spectrum) in enumerate(zip(products, self.spectra, strict=True)):
            correlation = fft.irfft(spectrum * fft.rfft(product).conj(), len(product))
            signs = 2 if level >= 2 else 1  # below that, k and -k are one point
            total = np.resize(total, len(product))
            total += signs * (np.sum(product - 1) + weight * correlation)
            if level >= MIN_LEVEL:
                rows.append(np.log(total / 2**level) / self.smoothness)
        return rows


def score(log_errors, best):
    """Return each candidate's worst regret, plus its mean regret so that no level is left slack."""
    worst = total = np.zeros(1)
    for row, lowest in zip(log_errors, best, strict=True):
        worst = np.maximum(np.resize(worst, len(row)), row - lowest)
        total = np.resize(total, len(row)) + row - lowest
    return worst + total / len(best)


def search_leading():
    """Return exponents that are good in the first 2, 3, … dimensions at every level at once."""
    criterion = Criterion(smoothness=4, max_level=LEADING_MAX_LEVEL)
    beam, scores = [(0,)], np.zeros(1)
    for dim in range(2, LEADING_DIMENSION + 1):
        errors = [criterion.log_errors(criterion.products(vector, 1.0), 1.0) for vector in beam]
        best = np.min([[row.min() for row in rows] for rows in errors], axis=0)
        # The lattice is chosen most often, and gains most, in the fewest dimensions.
        extended = scores[:, None] + np.array([score(rows, best) for rows in errors]) / dim
        kept = np.argsort(extended, axis=None, kind="stable")[:BEAM_WIDTH]
        parents, exponents = np.unravel_index(kept, extended.shape)
        beam = [(*beam[i], int(e)) for i, e in zip(parents, exponents, strict=True)]
        scores = extended[parents, exponents]
        print(f"{dim} dimensions: score {scores[0]:.3f}", flush=True)
    return beam[0]


def search_all(leading):
    """Return every exponent, keeping the low bits of the leading components."""
    criterion = Criterion(smoothness=2, max_level=MAX_LEVEL)
    stride = 2 ** (LEADING_MAX_LEVEL - 2)  # 5^stride is 1 modulo 2^LEADING_MAX_LEVEL
    exponents = [0]
    products = criterion.products(exponents, 1.0)
    for j in range(1, DIMENSION):
        weight = 1 / (j + 1) ** 2
        errors = criterion.log_errors(products, weight)
        if j < len(leading):
            open_levels = errors[LEADING_MAX_LEVEL + 1 - MIN_LEVEL :]
            errors = [row[leading[j] :: stride] for row in open_levels]
        choice = int(np.argmin(score(errors, [row.min() for row in errors])))
        exponents.append(leading[j] + stride * choice if j < len(leading) else choice)
        products = criterion.append(products, exponents[-1], weight)
    return exponents


def main():
    parser = argparse.ArgumentParser(description="Search for the lattice's generating vector.")
    table = Path(points.__file__).with_name("generating_vector.txt")
    parser.add_argument("--output", type=Path, default=table)
    output = parser.parse_args().output

    vector = powers_of_five(MAX_LEVEL)[search_all(search_leading())]
    high_bits = np.random.default_rng(0).integers(points.MAX_POINTS >> MAX_LEVEL, size=DIMENSION)
    vector[1:] += high_bits[1:] << MAX_LEVEL
    header = "Written by `python -m benchmarks.lattice_search`. One component a line."
    np.savetxt(output, vector, fmt="%d", header=header)


if __name__ == "__main__":
    main()
