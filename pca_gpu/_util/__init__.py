"""Small parts that know nothing of PCA."""
