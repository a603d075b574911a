"""The `shotrelay` command."""
