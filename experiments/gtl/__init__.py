"""Measurements of Generative Tabular Learning."""
