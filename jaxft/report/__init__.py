"""A run's results as terminal text and as an HTML report."""
