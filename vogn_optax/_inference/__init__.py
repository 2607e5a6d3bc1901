"""What a trained posterior is used for: prediction, continual learning and diagnostics."""
