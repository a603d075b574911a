"""Decides which volumes go where."""
