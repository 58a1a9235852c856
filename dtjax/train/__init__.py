"""Training the tokens: examples, the loss, one step, the loop and the choice of a step."""
