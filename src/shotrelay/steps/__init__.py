"""The steps. Each is one idempotent function of a context and an id.

scan > plan > (for each admitted replica) stage > pack > transfer > publish > release
"""
