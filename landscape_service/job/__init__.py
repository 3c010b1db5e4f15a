"""Turns a job file into plain objects."""
