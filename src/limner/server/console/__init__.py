"""The web console: server-rendered pages on the same `Workspace` API as the command line."""
