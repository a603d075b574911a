"""Verified copies of fusion experiment archives at distant sites."""
