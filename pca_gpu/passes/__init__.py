"""Passes over the data: to accumulate sums, or to apply a model."""
