"""The order of work, the run folder and resuming."""
