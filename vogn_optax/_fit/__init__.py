"""From a model and data to a fitted model."""
