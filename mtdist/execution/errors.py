"""The error for a cluster that cannot be used."""

from mtdist.errors import InputError


class ClusterError(InputError):
    """The cluster is unreachable, has no usable workers, or is misconfigured."""
