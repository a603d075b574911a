"""Calculations that need no catalog, site or source."""
