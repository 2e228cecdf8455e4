"""The in-memory data model: events, identity, interactions and timelines."""
