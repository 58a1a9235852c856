"""The inputs of each command, opened and checked, and the stages that it runs on them."""
