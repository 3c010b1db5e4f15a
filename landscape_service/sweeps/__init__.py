"""Decides which points to measure, and keeps the workers busy with them."""
