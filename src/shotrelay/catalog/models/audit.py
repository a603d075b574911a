"""What audits have read."""
