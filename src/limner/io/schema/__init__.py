"""Infers the role of each column from its header and its values."""
