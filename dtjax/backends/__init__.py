"""OpenAI-compatible chat servers: requests, replies, and the ids that a server shows."""
