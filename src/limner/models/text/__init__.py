"""Keywords, topics and text neighbors of items, from their titles and other text attributes."""
