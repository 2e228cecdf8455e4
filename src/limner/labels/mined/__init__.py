"""Mined labels, which come from comparing users, items and baskets."""
