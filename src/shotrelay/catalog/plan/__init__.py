"""Rules, and the plans that deliver what the rules want."""
