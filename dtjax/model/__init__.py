"""The frozen language model: files, weights, the Flax decoder and greedy decoding."""
