"""What a store should hold, and what audits have found there."""
