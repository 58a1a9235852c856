"""Writing answers: greedy decoding and the scheduler that keeps it busy."""
