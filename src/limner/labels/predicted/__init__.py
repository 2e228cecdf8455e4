"""Predicted labels: what users will do within the horizon, learned from outcomes after earlier cutoffs."""
