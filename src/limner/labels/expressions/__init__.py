"""The rule language of audiences and declared labels. A rule is parsed as data and never executed as code."""
