"""User surveys on recommendations: stratified sampling, answer collection and analysis."""
