"""The merge of three or more fine-tunes: a search for the best mix, and the plane through it."""
