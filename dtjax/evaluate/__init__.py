"""A test: its plan, its probes, the figures of its answers, its checks and its verdict."""
