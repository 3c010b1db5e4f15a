"""From points to tallies: a plain reference, and fast paths that are verified against it."""
