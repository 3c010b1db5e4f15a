"""Training a curve or a fast geometric ensemble, and evaluating ensembles."""
