"""What outlives a process: the run folder, training checkpoints and the cache."""
