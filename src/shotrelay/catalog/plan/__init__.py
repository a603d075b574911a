"""Rules, and the plans that bring what they lack."""
