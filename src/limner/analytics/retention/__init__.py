"""Retention analysis: cohorts, funnels, survival curves and churn. A censored outcome never counts as churn."""
