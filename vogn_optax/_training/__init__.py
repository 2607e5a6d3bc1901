"""The training step, and the Monte Carlo estimate that it is built on."""
