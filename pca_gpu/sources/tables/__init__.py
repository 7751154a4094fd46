"""Data with named columns: data frames, and what the formats of tables share."""
