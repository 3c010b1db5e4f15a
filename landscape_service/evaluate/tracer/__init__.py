"""The fast path that records a forward pass as a graph, improves it, and replays it."""
