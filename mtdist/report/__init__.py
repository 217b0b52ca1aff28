"""HTML, plots and exports."""
