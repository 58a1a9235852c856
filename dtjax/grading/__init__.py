"""Whether a reply is right. Training and evaluation both ask."""
