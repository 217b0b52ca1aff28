"""The cohort, model and library files, and tables."""
