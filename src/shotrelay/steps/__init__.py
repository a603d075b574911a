"""The steps. Each is a function of a context and an id, and is safe to run again.

scan > plan > (for each admitted replica) stage > pack > transfer > publish > release
"""
