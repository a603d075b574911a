"""Queries for the commands and the Replication page. They change nothing."""
