"""Changes to a recipe by setting name, as in `train --set` and a sweep's grid."""

import copy
from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

from sklearn.base import clone

from mtdist._numeric.validation import BOOLEAN, make_range_rule
from mtdist.errors import InputError
from mtdist.massive.patches import validate_cube_size
from mtdist.massive.recipes import Recipe, View

MAX_FOLDS = 10**9
_RECIPE_RULES = {
    "shrinkage": make_range_rule(0, 1),
    "survivor_sensitivity": make_range_rule(0, 1),
    "survivors_per_scan": make_range_rule(0, 1e6),
    "polyps": make_range_rule(1, 1e6, integer=True),
    "non_polyps": make_range_rule(1, 1e6, integer=True),
    "hard_negatives": make_range_rule(0, 1e6, integer=True),
    "copies": make_range_rule(1, 64, integer=True),
    "sensitivity": make_range_rule(0, 1),
    "false_marks_per_scan": make_range_rule(0, 1e6),
    "most_false_marks_per_scan": make_range_rule(0, 1e6),
    "folds": make_range_rule(2, MAX_FOLDS, integer=True),
    "seed": make_range_rule(0, 2**32 - 1, integer=True),
}
_CUBE_RULES = {
    "size": make_range_rule(7, 64, integer=True),
    "voxel_mm": make_range_rule(0.1, 5),
    "growth": make_range_rule(0, 0.25),
    "aligned": BOOLEAN,
    "contrast": make_range_rule(0, 2),
}


def with_settings(recipe: Recipe, settings: Mapping[str, Any]) -> Recipe:
    """Return a copy of a recipe with some settings changed.

    Parameters
    ----------
    recipe : Recipe
        It is not modified.
    settings : mapping
        Values by name. A name is a number of the recipe, a field of the cubes, or a parameter of
        the classifier or its regressor. It applies to every view.

    Returns
    -------
    Recipe

    Raises
    ------
    InputError
        If a name is unknown or a value is invalid.

    Examples
    --------
    >>> from mtdist.massive import make_recipe
    >>> with_settings(make_recipe("svr"), {"sigma": 2}).views[0].classifier.regressor
    KernelSVR(sigma=2)
    """
    recipe = copy.deepcopy(recipe)
    if unknown := [name for name in settings if name not in get_setting_names(recipe)]:
        raise InputError(
            f"{recipe.name} has no setting {unknown[0]!r}. "
            f"It has {', '.join(sorted(get_setting_names(recipe)))}"
        )
    for name, value in settings.items():
        if (name, value) == ("folds", "loo"):
            value = MAX_FOLDS  # there are never more folds than patients
        if name in _RECIPE_RULES:
            _RECIPE_RULES[name].check(name, value)
            setattr(recipe, name, value)
            continue
        for view in recipe.views:
            if name in _CUBE_RULES:
                _CUBE_RULES[name].check(name, value)
                view.cubes = replace(view.cubes, **{name: value})
            for path in _get_parameter_paths(view).get(name, []):
                view.classifier = clone(view.classifier).set_params(**{path: value})
                view.grid.pop(path, None)
    for view in recipe.views:
        _validate_view(view)
    return recipe


def get_setting_names(recipe: Recipe) -> set[str]:
    """Return the names that `with_settings` accepts for `recipe`."""
    names = {*_RECIPE_RULES, *(field.name for field in fields(recipe.views[0].cubes))}
    return names.union(*map(_get_parameter_paths, recipe.views))


def _get_parameter_paths(view: View) -> dict[str, list[str]]:
    """Group the classifier's nested parameters by last name, as `regressor__sigma` by `sigma`."""
    paths: dict[str, list[str]] = {}
    for path, value in view.classifier.get_params().items():
        if not hasattr(value, "get_params") and not path.endswith(("intensity", "__method")):
            paths.setdefault(path.rpartition("__")[2], []).append(path)
    return paths


def _validate_view(view: View) -> None:
    """Raise InputError for an invalid parameter before any fit starts."""
    classifier = view.classifier
    try:
        for estimator in (classifier, *classifier.get_params().values()):
            if hasattr(estimator, "validate_parameters"):
                estimator.validate_parameters()
        width = max(classifier.train_width, classifier.score_width)
        validate_cube_size((view.cubes.size,) * 3, classifier.patch_radius, width)
    except (TypeError, ValueError) as error:
        raise InputError(str(error)) from None
