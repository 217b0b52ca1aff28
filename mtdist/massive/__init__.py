"""Massive training: patches, teaching values, scoring, and the detector built on them."""

import lazy_loader

# Names load on first use, so that reading a model's description does not wait for scikit-learn.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
