"""A replica's steps: stage, pack, transfer, publish and release."""
