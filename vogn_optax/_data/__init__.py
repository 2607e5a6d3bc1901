"""Arrays, tables and streams, and their scaling, for fitting and predicting alike."""
