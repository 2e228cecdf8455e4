"""The online request path without HTTP: a snapshot plus the records queued since it was built."""
