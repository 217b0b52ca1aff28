"""Training recipes: the default, the paper's preset, and each method's regressor."""

import inspect
from dataclasses import dataclass, field
from typing import Any

from mtdist import regression
from mtdist._numeric.validation import NONE, make_choice_rule
from mtdist.colon import FEATURES, CubeSpec
from mtdist.massive.classifier import MassiveTrainingClassifier
from mtdist.massive.experts import MixtureOfExperts
from mtdist.massive.final import FinalClassifier
from mtdist.massive.patches import compute_min_cube_size

METHODS = {
    "svr": "KernelSVR",
    "gpr": "KernelGPR",
    "ann": "NeuralRegressor",
    "experts": "NeuralRegressor",
    "compact": "CompactKernelRegressor",
}
PRESETS = ("default", "paper")
REDUCTIONS = ("pca", "eigenmap")


@dataclass
class View:
    """A kind of cube, and the classifier that is trained on it.

    Parameters
    ----------
    cubes : CubeSpec
        How cubes are extracted.
    classifier : MassiveTrainingClassifier
        Unfitted.
    grid : dict, optional
        Lists of values of the classifier's parameters, as in GridSearchCV. The combination with the
        highest held-out AUC is used.
    """

    cubes: CubeSpec
    classifier: MassiveTrainingClassifier
    grid: dict[str, list[Any]] = field(default_factory=dict)

    @property
    def training_cubes(self) -> CubeSpec:
        """The cubes cropped to the classifier's windows. Extraction dominates a fit's time."""
        max_width = max(self.classifier.train_width, self.classifier.score_width)
        min_size = compute_min_cube_size(self.classifier.patch_radius, max_width)
        return self.cubes if self.grid else self.cubes.middle(min_size)


@dataclass
class Recipe:
    """All settings of a model before it is trained. `make_recipe` returns the presets.

    Parameters
    ----------
    name : str
        Starts the model's description.
    views : list of View
        The massive-training classifiers.
    final : estimator, optional
        The final classifier, with `fit` and `predict_proba`. With None, the score is the
        massive-training score.
    uncertainty : bool
        Whether the first view's regressor supports `predict(X, return_std=True)`.
    features : tuple of str
        The inputs of the discriminant and the final classifier.
    shrinkage : float
        The shrinkage of the discriminant's covariances.
    survivor_sensitivity, survivors_per_scan : float
        The discriminant's cutoff passes at least this fraction of the held-out polyps, and at least
        this many non-polyps per scan.
    polyps, non_polyps, hard_negatives : int
        The maximum numbers of examples. Hard negatives are the non-polyps that a first fit scores
        highest.
    copies : int
        The number of cubes per example. All except the first are augmented.
    sensitivity, false_marks_per_scan, most_false_marks_per_scan : float
        The parameters of `mtdist.massive.threshold.choose_threshold`.
    folds : int
        The number of cross-validation folds.
    seed : int
        Seeds the folds, the examples and the augmentation.
    """

    name: str
    views: list[View]
    final: Any = None
    uncertainty: bool = False

    features: tuple[str, ...] = FEATURES
    shrinkage: float = 0.1
    survivor_sensitivity: float = 0.98
    survivors_per_scan: float = 20

    polyps: int = 10
    non_polyps: int = 10
    hard_negatives: int = 0
    copies: int = 1

    sensitivity: float = 0.95
    false_marks_per_scan: float = 2.0
    most_false_marks_per_scan: float = 2.0

    folds: int = 5
    seed: int = 0


def make_recipe(
    method: Any = None, preset: str = "default", reduction: str | None = None
) -> Recipe:
    """Return a preset recipe for a regressor.

    Parameters
    ----------
    method : str or estimator, optional
        "svr", "gpr", "ann", "experts", "compact", or any scikit-learn regressor. The default is
        "compact", or "svr" for the paper's preset.
    preset : {"default", "paper"}, default "default"
        The settings to start from.
    reduction : {"pca", "eigenmap"}, optional
        Reduces the regressor's inputs.

    Returns
    -------
    Recipe

    Raises
    ------
    InputError
        If a name is unknown.

    Examples
    --------
    >>> make_recipe("gpr", "paper").views[0].classifier.sigma_w
    2.7
    """
    make_choice_rule(*PRESETS).check("preset", preset)
    (make_choice_rule(*REDUCTIONS) | NONE).check("reduction", reduction)
    if method is None:
        method = "svr" if preset == "paper" else "compact"
    if isinstance(method, str):
        make_choice_rule(*METHODS).check("method", method)
        name, regressor = method, getattr(regression, METHODS[method])()
    else:
        name, regressor = type(method).__name__, method
    uncertainty = "return_std" in inspect.signature(regressor.predict).parameters
    if reduction:
        regressor = regression.ReducedRegressor(regressor, reduction)
    classifier_type = MixtureOfExperts if name == "experts" else MassiveTrainingClassifier
    classifier = classifier_type(regressor, intensity="scaled")
    make_preset = _make_paper_recipe if preset == "paper" else _make_default_recipe
    recipe = make_preset(name, classifier)
    recipe.uncertainty = uncertainty
    if reduction:
        recipe.name += f" after {reduction}"
    return recipe


def _make_paper_recipe(name: str, classifier: MassiveTrainingClassifier) -> Recipe:
    classifier.set_params(sigma_w=2.7 if name == "gpr" else 3.3)
    return Recipe(
        f"{name} with the paper's settings",
        [View(CubeSpec(aligned=False), classifier)],
        survivor_sensitivity=1.0,
        survivors_per_scan=5,
        sensitivity=1.0,
        most_false_marks_per_scan=1e6,
    )


def _make_default_recipe(name: str, classifier: MassiveTrainingClassifier) -> Recipe:
    # Voxels grow with the candidate, so that one patch holds all of it and the wall around it.
    cubes = CubeSpec(size=17, growth=0.127, contrast=0.5)
    # One patch from each of many examples does better than many patches from a few.
    classifier.set_params(train_width=1, sigma_t=1.0, score_width=3, sigma_w=0.45)
    # Other regressors hold all their patches at once, so they get about the paper's 10,000.
    polyps, non_polyps, hard_negatives = 2000, 2500, 500
    if classifier.is_solved_from_sums():
        polyps, non_polyps, hard_negatives = 10_000, 15_000, 2000
    if name == "compact":
        getattr(classifier.regressor, "regressor", classifier.regressor).n_centres = 2048
    return Recipe(
        name,
        [View(cubes, classifier)],
        FinalClassifier(),
        polyps=polyps,
        non_polyps=non_polyps,
        hard_negatives=hard_negatives,
        copies=2,
        # Scoring is cheap, and a discriminant can drop a large polyp because it is unusual.
        survivor_sensitivity=1.0,
        survivors_per_scan=150,
    )
