"""Findings from a stored result."""
