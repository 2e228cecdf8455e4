"""Reads and formats the user profiles of a snapshot."""
