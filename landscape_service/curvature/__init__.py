"""How sharp the loss is at a point: eigenvalues, trace, density and the worst rise nearby."""
