"""Models of other libraries as targets. Each module imports its library."""
