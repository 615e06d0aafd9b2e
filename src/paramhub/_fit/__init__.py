"""`fit`: a whole training loop for a model of dense arrays."""
