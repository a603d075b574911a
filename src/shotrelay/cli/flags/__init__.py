"""The flags that commands share, and those of the commands with subcommands."""
