"""The defaults of `vogn`. They are released, so they stay as they are."""

MOMENTUM = 0.9
CURVATURE_RATE = 1e-3
PRIOR_PRECISION = 20.0
DAMPING = 1e-3
INITIAL_CURVATURE = 1e-2
