"""Boosted trees as NumPy arrays, which can be stored and evaluated without scikit-learn."""

from typing import Self

import numpy as np

MAX_DEPTH = 5


class BoostedTrees:
    """scikit-learn's gradient boosting classifier with `tree_count` trees."""

    def __init__(self, tree_count: int = 300) -> None:
        self.tree_count = tree_count

    def fit(self, X: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> Self:
        """Fit the trees to weighted samples, and copy their nodes into arrays."""
        # Imported late: scoring needs only the arrays, and scikit-learn loads slowly.
        from sklearn.ensemble import GradientBoostingClassifier

        boosting = GradientBoostingClassifier(
            n_estimators=self.tree_count,
            learning_rate=0.05,
            max_depth=MAX_DEPTH,
            min_samples_leaf=int(np.clip(labels.sum() // 20, 2, 20)),
            max_features="sqrt",
            subsample=0.6,
            init="zero",
            random_state=0,
        ).fit(X, labels, weights)
        trees = [estimator.tree_ for estimator in boosting.estimators_[:, 0]]
        self.roots_ = np.cumsum([0, *(tree.node_count for tree in trees[:-1])])
        children = []
        for tree, root in zip(trees, self.roots_, strict=True):
            pairs = np.column_stack([tree.children_left, tree.children_right])
            # A leaf leads to itself, so that every descent takes the same number of steps.
            children.append(root + np.where(pairs < 0, np.arange(len(pairs))[:, None], pairs))
        self.children_ = np.concatenate(children).astype(np.int32)
        self.features_ = np.concatenate([tree.feature for tree in trees]).clip(0).astype(np.int32)
        self.thresholds_ = np.concatenate([tree.threshold for tree in trees])
        self.values_ = boosting.learning_rate * np.concatenate(
            [tree.value[:, 0, 0] for tree in trees]
        )
        return self

    def decision_function(self, X: np.ndarray) -> np.ndarray:
        """Return the log odds of class 1."""
        X = X.astype(np.float32)  # scikit-learn compares in float32
        nodes = np.tile(self.roots_, (len(X), 1))
        for _ in range(MAX_DEPTH):
            above = np.take_along_axis(X, self.features_[nodes], axis=1) > self.thresholds_[nodes]
            nodes = self.children_[nodes, above.astype(int)]
        return self.values_[nodes].sum(axis=1)
