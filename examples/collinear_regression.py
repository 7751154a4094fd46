"""Regression on components, where collinear features make least squares unstable.

In the diabetes data (Efron, Hastie, Johnstone and Tibshirani), total cholesterol, s1, is almost a sum of s2, s3 and s5.
"""

import numpy as np
from sklearn.datasets import load_diabetes
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import ShuffleSplit, cross_validate
from sklearn.pipeline import make_pipeline

from pca_gpu import PCA

X, y = load_diabetes(return_X_y=True, scaled=False)
eigenvalues = PCA(standardize=True).fit(X).explained_variance_
print(f"The largest eigenvalue is {eigenvalues[0] / eigenvalues[-1]:.0f} times the smallest.")

# With all 10 components this is ordinary least squares.
splits = ShuffleSplit(100, train_size=40, test_size=300, random_state=0)
for k in (10, 7, 4):
    model = make_pipeline(PCA(k, standardize=True), LinearRegression())
    fits = cross_validate(model, X, y, cv=splits, return_estimator=True)
    s1 = [(regression.coef_ @ pca.components_)[4] for pca, regression in fits["estimator"]]
    print(
        f"{k:2} components, 40 rows: R² {fits['test_score'].mean():.2f} on new rows, "
        f"coefficient of s1 {np.mean(s1):5.1f} ± {np.std(s1):.1f}"
    )
