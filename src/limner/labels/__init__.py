"""Labels: the values of a user profile. Each is declared once and listed in the registry."""
