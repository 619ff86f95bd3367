"""The contestants, each set up as its expert would. See `benchmarks.race.process`."""
