"""Volumes and their replicas, from admitted to verified."""
