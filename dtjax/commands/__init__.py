"""One short function for each command: the order of work, and no method."""
