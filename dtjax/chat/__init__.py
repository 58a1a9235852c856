"""Conversations, and how they become token ids."""
