"""The pure function from a RunConfig to jobs, and the cache keys that identify them."""
