"""Results as DICOM objects: a structured report, segmentations and a summary image."""
