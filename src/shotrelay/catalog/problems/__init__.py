"""What a person may need to look at, and what a person has said about it."""
