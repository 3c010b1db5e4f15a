"""Permutes one checkpoint's units to match another's, with no description of the architecture."""
