"""Benchmarks on emulated long links. docs/reference/performance.md has method and figures."""
