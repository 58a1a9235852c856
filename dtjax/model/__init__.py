"""The frozen language model: its families, its weights and the decoder."""
