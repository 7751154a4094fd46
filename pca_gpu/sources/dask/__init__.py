"""Inputs whose partitions are worked on where they live, as Dask tasks."""
