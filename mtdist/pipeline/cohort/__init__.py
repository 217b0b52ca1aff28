"""Commands that update and inspect a cohort."""
