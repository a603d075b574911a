"""What a scan records: a source's listing, and how it differs from the last."""
