"""Training the tokens: examples, labels, loss and step."""
