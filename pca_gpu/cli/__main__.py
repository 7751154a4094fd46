from pca_gpu.cli import main

main()
