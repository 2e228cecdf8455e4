"""The HTTP service: the JSON API and the web console, as thin layers over `Workspace`."""
