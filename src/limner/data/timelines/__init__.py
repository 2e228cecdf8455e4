"""The events of each user in time order, and their aggregates as of any time."""
