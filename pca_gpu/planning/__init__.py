"""Choosing the device, the solver and the precision of a job, from a few coarse prices and a sample of its rows."""
