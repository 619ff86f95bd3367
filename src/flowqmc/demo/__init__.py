"""The demo, and the convergence study that it draws."""
