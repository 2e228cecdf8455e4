"""Association rules: which items occur together in baskets."""
