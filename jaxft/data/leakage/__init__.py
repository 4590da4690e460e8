"""Detection of rows and columns that would leak the target into a held-out score."""
