"""Tabular fine-tuning: from validated inputs to a selected ensemble and its saved run."""
