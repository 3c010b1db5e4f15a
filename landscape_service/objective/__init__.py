"""The user's model, batches and metrics, as they bring them."""
