"""Fact labels, which are aggregated from events or imported."""
