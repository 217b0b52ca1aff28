from .classifier import MassiveTrainingClassifier as MassiveTrainingClassifier
from .detector import Detector as Detector
from .experts import MixtureOfExperts as MixtureOfExperts
from .recipes import Recipe as Recipe
from .recipes import View as View
from .recipes import make_recipe as make_recipe
from .training import fit_detector as fit_detector
