"""Interpolates a surface from some of its points, and knows where it cannot."""
