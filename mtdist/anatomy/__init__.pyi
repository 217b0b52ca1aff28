from .coverage import find_coverage_problems as find_coverage_problems
from .coverage import summarize_segments as summarize_segments
from .location import locate_points as locate_points
from .tracing import ColonAnatomy as ColonAnatomy
from .tracing import trace_colon as trace_colon
