"""Reads files, databases and data frames into events, and exports tables to files."""
