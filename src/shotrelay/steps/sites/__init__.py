"""Checks sites and links, and shares them between transfers."""
