"""The flags of the commands that look after the copies and the catalog."""
