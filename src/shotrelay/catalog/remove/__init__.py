"""Chooses the copies that a person wants removed, and records their removal."""
