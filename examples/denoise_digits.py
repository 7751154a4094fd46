"""Noise spreads over all components and digits over a few, so dropping the rest cleans them.

The handwritten digits are by Alpaydin and Kaynak.
"""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_digits

from pca_gpu import PCA

NOISE = 4
clean = load_digits().data
noisy = clean + np.random.default_rng(0).normal(0, NOISE, clean.shape)

# A component is worth keeping when its signal outweighs its noise: at twice the noise's variance.
pca = PCA(min_eigenvalue=2 * NOISE**2).fit(noisy)
denoised = pca.inverse_transform(pca.transform(noisy))
before, after = (np.sqrt(np.mean((digits - clean) ** 2)) for digits in (noisy, denoised))
print(f"{pca.n_components_} of 64 components cut the error from {before:.2f} to {after:.2f}.")

figure, axes = plt.subplots(3, figsize=(8, 3.6), layout="constrained")
for ax, (name, digits) in zip(axes, {"clean": clean, "noisy": noisy, "denoised": denoised}.items(), strict=True):
    ax.imshow(np.hstack(digits[:10].reshape(-1, 8, 8)), cmap="binary", vmin=0, vmax=16)
    ax.set_title(name)
    ax.set_axis_off()
figure.savefig("denoise_digits.png")
print("Wrote denoise_digits.png")
