"""Evidence on whether recommendations work for real users: A/B tests, off-policy estimates and surveys."""
