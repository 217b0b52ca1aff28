"""Polyp detection in CT colonography. Research software, not a medical device."""

import lazy_loader

__version__ = "0.1.0"

# Names load on first use, so that `mtdist --help` does not wait for NumPy.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
