from .ann import NeuralRegressor as NeuralRegressor
from .compact import CompactKernelRegressor as CompactKernelRegressor
from .gpr import KernelGPR as KernelGPR
from .inference import Expansion as Expansion
from .kernels import Kernel as Kernel
from .reduction import ReducedRegressor as ReducedRegressor
from .sums import KernelSums as KernelSums
from .svr import KernelSVR as KernelSVR
