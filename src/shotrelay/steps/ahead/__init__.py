"""Sends the files of live shots ahead, as drafts, while they are still being written."""
