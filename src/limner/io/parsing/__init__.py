"""Converts raw column values to typed records: ids, numbers, timestamps, actions and money."""
