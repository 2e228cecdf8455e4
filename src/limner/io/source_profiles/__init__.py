"""Source profiles: declared layouts of platform exports, and their detection by header."""
