from .cleansing import cleanse_block as cleanse_block
from .cubes import CubeSpec as CubeSpec
from .cubes import cut_cubes as cut_cubes
from .detection import Detection as Detection
from .detection import detect as detect
from .features import FEATURES as FEATURES
from .lumen import find_lumen as find_lumen
