"""The algorithms, each written once against a back end."""
