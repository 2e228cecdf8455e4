"""Read-only queries on a snapshot: profiles, audiences, items, retention and the HTML report."""
