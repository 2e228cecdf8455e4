"""A/B tests and campaign holdouts: their life cycle, sequential analysis and power analysis."""
