"""Checkpoints, batches and losses as users bring them."""
