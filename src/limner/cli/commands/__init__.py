"""One module for each group of commands. Function parameters are the flags, and docstrings are the help text."""
