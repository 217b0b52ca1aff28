"""Retrieval of similar cases, and the case-adaptive classifier."""

from mtdist.lazy import lazy_names

__getattr__ = lazy_names(
    __name__, {"CaseLibrary": "library", "CaseAdaptiveClassifier": "classifier"}
)
