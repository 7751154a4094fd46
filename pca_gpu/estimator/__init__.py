"""The estimator: parameters, methods and fitted attributes, with no mathematics."""
