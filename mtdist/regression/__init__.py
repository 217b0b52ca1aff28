"""Kernels and the regressors of massive training."""

import lazy_loader

# Names load on first use, so that scoring with an `Expansion` does not wait for scikit-learn.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
