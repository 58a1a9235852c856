"""Greedy coordinate gradient (GCG), which needs the weights."""
