"""Stops the import of a log if a column that it would not use could change its totals."""
