"""Decides which points to measure, and has workers measure them into a store."""
