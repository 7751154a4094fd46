"""A photograph kept as a few scores for each 16 x 16 patch. It is by danielbuechele (CC BY 2.0), from scikit-learn."""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_sample_image

from pca_gpu import PCA

SIDE = 16
image = load_sample_image("china.jpg")[:416, :640]
grid = image.reshape(26, SIDE, 40, SIDE, 3).swapaxes(1, 2)
patches = grid.reshape(-1, SIDE * SIDE * 3)

figure, axes = plt.subplots(2, 2, figsize=(11, 7.8), layout="constrained")
for ax, k in zip(axes.flat, (2, 8, 32, 128), strict=True):
    pca = PCA(k).fit(patches)
    scores = pca.transform(patches)
    restored = pca.inverse_transform(scores).clip(0, 255)

    stored = (scores.size + pca.components_.size + pca.mean_.size) / patches.size
    psnr = 10 * np.log10(255**2 / np.mean((restored - patches) ** 2))
    title = f"k = {k}: {stored:.1%} of the numbers, PSNR {psnr:.1f} dB"
    print(title)
    ax.imshow(restored.reshape(grid.shape).swapaxes(1, 2).reshape(image.shape) / 255)
    ax.set_title(title)
    ax.set_axis_off()
figure.savefig("image_compression.png")
print("Wrote image_compression.png")
