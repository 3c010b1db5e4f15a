"""Reads checkpoints, and checks that their tensors and settings fit the model."""
