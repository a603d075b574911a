"""Reads a store again, and repairs what is wrong with it."""
