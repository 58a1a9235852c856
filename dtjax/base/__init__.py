"""Settings, errors, result records, files and progress. Nothing here imports JAX."""
