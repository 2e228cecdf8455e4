"""The JSON API, with one router per resource."""
