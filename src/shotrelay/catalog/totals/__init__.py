"""Sums that are kept up to date, so that no report counts files."""
