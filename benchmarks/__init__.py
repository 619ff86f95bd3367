"""Scripts behind the figures in the docs. Run one as `python -m benchmarks.NAME`."""
