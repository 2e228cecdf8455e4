"""Attributes, such as gender, that are learned from the users who have a value and inferred for the others."""
