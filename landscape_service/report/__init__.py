"""Pictures and files made from a stored result."""
