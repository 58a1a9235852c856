"""The chat models that a test can ask: local weights, a server, or a stored run."""
