"""Benchmarks on emulated long links. docs/performance.md has the method and the figures."""
