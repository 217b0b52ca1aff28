"""The kernel form of case-adaptive classification: a Nyström feature map in front.

Distances between mapped cases approximate the kernel's own, so the library does not standardize.
"""

from sklearn.datasets import make_moons
from sklearn.kernel_approximation import Nystroem
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from mtdist import CaseAdaptiveClassifier, CaseLibrary

if __name__ == "__main__":
    (train, train_y), (known, known_y), (test, test_y) = (
        make_moons(count, noise=0.3, random_state=seed)
        for seed, count in enumerate([60, 1000, 2000])
    )
    maps = {
        "linear": StandardScaler(),
        "Gaussian kernel": make_pipeline(
            StandardScaler(), Nystroem(gamma=0.5, n_components=30, random_state=0)
        ),
    }
    for name, feature_map in maps.items():
        library = CaseLibrary(feature_map.fit_transform(known), known_y, standardise=False)
        model = CaseAdaptiveClassifier(k=100, alpha="cv")
        model.fit(feature_map.transform(train), train_y, library=library)
        result = model.adapt(feature_map.transform(test))
        print(
            f"{name}: AUC {roc_auc_score(test_y, result.baseline_scores):.3f} for the baseline, "
            f"{roc_auc_score(test_y, result.scores):.3f} adapted (alpha {model.alpha_:g})"
        )
