"""GPU benchmarks that need nothing but pca_gpu and CuPy: ``python -m benchmarks.gpu``."""
