"""From weighted points to estimates: mergeable sums, error bars and diagnostics."""
