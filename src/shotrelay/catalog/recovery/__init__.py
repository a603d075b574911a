"""Backups, and catalog entries that are made from what a store holds."""
