"""Resolves the stored imports into one deduplicated event log with canonical user ids."""
