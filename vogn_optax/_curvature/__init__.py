"""Per-example gradients and their first two moments."""
