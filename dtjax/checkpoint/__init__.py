"""Reading a model: Hub files, LoRA adapters, and weights into shards."""
