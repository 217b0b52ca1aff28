"""Conversion of public data sets to the tables that mtdist evaluates."""
