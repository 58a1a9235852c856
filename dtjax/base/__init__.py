"""Settings, errors, result records, storage and the cache. Nothing here imports JAX."""
