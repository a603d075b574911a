"""Metrics, messages and the nightly summary."""
