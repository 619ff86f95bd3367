"""Models for the benchmarks. Only `posteriordb` needs JAX; the peers import the rest."""
