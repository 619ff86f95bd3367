"""Other libraries on the same problems. Each script runs in an environment of its own."""
