"""One module per way of choosing a slice of weight space."""
