"""Stan programs as targets."""
