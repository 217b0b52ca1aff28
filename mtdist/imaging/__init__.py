"""Volumes with their geometry, and the readers of DICOM and image files."""

import lazy_loader

# Names load on first use, so that opening a cohort does not import the readers.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
