"""Eigenfaces, and the distance from them as a face detector. The pictures are from Labeled Faces in the Wild
(Huang, Ramesh, Berg and Learned-Miller), as bundled with scikit-image: pip install scikit-image.
"""

import numpy as np
from skimage.data import lfw_subset
from sklearn.metrics import roc_auc_score

from pca_gpu import PCA, plots

pictures = lfw_subset().reshape(200, -1)  # 100 faces, then 100 other things, each 25 x 25
pictures = pictures - pictures.mean(axis=1, keepdims=True)
pictures /= np.linalg.norm(pictures, axis=1, keepdims=True).clip(1e-9)  # the same brightness and contrast for all

pca = PCA(12).fit(pictures[:70])
print(f"12 eigenfaces keep {pca.explained_variance_ratio_.sum():.0%} of the variance of 70 faces.")

distance = pca.diagnose(pictures[70:])["spe"]
is_other = np.arange(70, 200) >= 100
print(
    f"The distance from them tells 30 new faces from 100 other things with AUC {roc_auc_score(is_other, distance):.2f}."
)

plots.images(pca, (25, 25)).figure.savefig("eigenfaces.png", dpi=150)
print("Wrote eigenfaces.png")
