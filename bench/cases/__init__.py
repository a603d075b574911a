"""Every module here is imported, and registers its cases with `bench.registry.case`."""
