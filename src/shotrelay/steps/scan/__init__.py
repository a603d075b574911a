"""Finds what a source has."""
