"""Any regressor on fewer inputs: principal components, or a Laplacian eigenmap."""

from typing import Any, Self

import numpy as np
from scipy import linalg
from sklearn.base import clone
from sklearn.decomposition import PCA
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from mtdist._numeric.simd import LOWEST_EXPONENT
from mtdist._numeric.threads import map_threads, split_range
from mtdist._numeric.validation import COUNT, NONE, SEED, Rule, make_choice_rule
from mtdist.regression.base import FLOAT_DTYPES, Regressor
from mtdist.regression.inference import Basis
from mtdist.regression.kernels import Kernel
from mtdist.regression.svr import KernelSVR

LANDMARK_COUNT = 1536
BLOCK_SIZE = 512


class ReducedRegressor(Regressor):
    """A regressor on the principal components or the Laplacian eigenmap of its inputs.

    Both reductions keep the inputs' overall scale, so a kernel's width still applies.

    Parameters
    ----------
    regressor : estimator, optional
        The regressor. The default is `KernelSVR()`.
    method : {"pca", "eigenmap"}, default "pca"
        The eigenmap is computed on random landmarks, and extended by Nyström's formula.
    n_components : int, default 20
        The maximum number of coordinates.
    n_neighbours : int, default 10
        The heat kernel's width is the RMS distance to the neighbor of this rank.
    random_state : int, RandomState or None, default 0
        Seeds the selection of landmarks.
    """

    _rules = {
        "regressor": Rule("an estimator", lambda value: hasattr(value, "fit")) | NONE,
        "method": make_choice_rule("pca", "eigenmap"),
        "n_components": COUNT,
        "n_neighbours": COUNT,
        "random_state": SEED,
    }

    def __init__(
        self,
        regressor: Any = None,
        method: str = "pca",
        n_components: int = 20,
        n_neighbours: int = 10,
        random_state: int | None = 0,
    ) -> None:
        self.regressor = regressor
        self.method = method
        self.n_components = n_components
        self.n_neighbours = n_neighbours
        self.random_state = random_state

    def fit(self, X: Any, y: Any) -> Self:
        """Fit the reduction, then the regressor.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The inputs.
        y : array-like of shape (n_samples,)
            The targets.

        Returns
        -------
        self

        Raises
        ------
        InputError
            If a parameter is invalid.
        """
        self.validate_parameters()
        X, y = validate_data(self, X, y, dtype=FLOAT_DTYPES, y_numeric=True, ensure_min_samples=2)
        if self.method == "pca":
            self.mean_ = X.mean(axis=0, dtype=np.float64)
            pca = PCA(min(self.n_components, *X.shape), svd_solver="covariance_eigh")
            self.projection_ = pca.fit(X - self.mean_).components_.T
        else:
            self._fit_eigenmap(X)
        regressor = KernelSVR() if self.regressor is None else clone(self.regressor)
        self.regressor_ = regressor.fit(self._project_rows(X), y)
        return self

    def predict(self, X: Any, **options: Any) -> Any:
        """Predict the targets.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The inputs.
        **options
            Passed to the regressor's `predict`, such as `return_std`.

        Returns
        -------
        ndarray or tuple of ndarray
            The regressor's result.
        """
        reduced = self.reduce(X)
        return self.regressor_.predict(reduced, **options)

    def reduce(self, X: Any) -> np.ndarray:
        """Compute the regressor's inputs.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The inputs.

        Returns
        -------
        ndarray of shape (n_samples, n_components)
        """
        check_is_fitted(self)
        return self._project_rows(validate_data(self, X, dtype=FLOAT_DTYPES, reset=False))

    def _fit_eigenmap(self, X: np.ndarray) -> None:
        self.landmarks_ = X[
            check_random_state(self.random_state).permutation(len(X))[:LANDMARK_COUNT]
        ]
        count = len(self.landmarks_)
        squares = Basis(Kernel("squared_distance"), self.landmarks_).compute_matrix(self.landmarks_)
        rank = min(self.n_neighbours, count - 1)
        self.width_ = float(np.sqrt(np.partition(squares, rank, axis=1)[:, rank].mean()) or 1)
        affinity = np.exp(squares / (-2 * self.width_**2))
        roots = np.sqrt(affinity.sum(axis=1))
        # Of the solutions of W f = lambda D f, the highest is constant and is dropped.
        index_range = max(count - 1 - self.n_components, 0), count - 2
        _, vectors = linalg.eigh(affinity / np.outer(roots, roots), subset_by_index=index_range)
        self.projection_ = vectors[:, ::-1] / roots[:, None]
        variance = self._project_rows(self.landmarks_).var(axis=0).sum()
        self.projection_ *= np.sqrt(self.landmarks_.var(axis=0).sum() / (variance or 1))

    def _project_rows(self, X: np.ndarray) -> np.ndarray:
        blocks = [X[start:stop] for start, stop in split_range(len(X), BLOCK_SIZE)]
        if self.method == "pca":
            return np.vstack(map_threads(lambda x: (x - self.mean_) @ self.projection_, blocks))
        basis = Basis(Kernel("squared_distance", self.width_ * np.sqrt(2)), self.landmarks_)

        def embed_block(rows: np.ndarray) -> np.ndarray:
            # Subtracting the nearest landmark's distance keeps a distant input's affinities > 0.
            squares = basis.compute_matrix(rows)
            affinity = np.exp(np.maximum(squares.min(axis=0) - squares, LOWEST_EXPONENT))
            return affinity.T @ self.projection_ / affinity.sum(axis=0)[:, None]

        return np.vstack(map_threads(embed_block, blocks))
