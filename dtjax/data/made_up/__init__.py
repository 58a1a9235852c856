"""Conversations for the user's own tools, made up from their schemas without a model."""
