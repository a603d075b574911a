"""Removes copies from a store, when a person asks for it."""
