"""The plain objects that every other package shares."""
