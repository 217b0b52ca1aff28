"""The source index, planner, stage functions and driver of a run."""
