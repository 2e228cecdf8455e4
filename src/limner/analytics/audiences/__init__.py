"""Audiences: selecting users by a rule, describing them, and finding lookalikes."""
