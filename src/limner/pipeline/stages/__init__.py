"""The steps of a build that derive the tables of a snapshot from the resolved log."""
