"""A cross-validated comparison of generators on one table."""
