"""From coefficients to metric values: a plain reference, and fast paths checked against it."""
