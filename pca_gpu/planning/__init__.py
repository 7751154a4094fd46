"""Choosing the device, the solver and the precision of a job, from a few coarse prices and a sample of its rows."""

from pca_gpu.core.plan import Plan

__all__ = ["Plan"]  # a plan that release 0.1.0 pickled names it here
