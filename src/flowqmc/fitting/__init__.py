"""The loop that fits a transport to a density."""
