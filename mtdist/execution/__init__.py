"""Task execution on threads or on a Dask cluster."""
