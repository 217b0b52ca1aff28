"""The case library format."""
