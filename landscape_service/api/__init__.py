"""The functions behind the public names, which join the other packages together."""
