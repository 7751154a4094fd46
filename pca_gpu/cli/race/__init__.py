"""What `pca-gpu bench` runs: the matrix, the libraries that fit it, and their times and errors."""
