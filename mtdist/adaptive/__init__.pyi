from .classifier import CaseAdaptiveClassifier as CaseAdaptiveClassifier
from .library import CaseLibrary as CaseLibrary
