"""The cohort format."""
