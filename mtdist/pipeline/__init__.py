"""The cluster, and every job that runs on it."""
