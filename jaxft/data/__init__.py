"""From files to episodes: parsing, schemas, numeric tables, splits and preprocessing."""
