"""The durable state of a workspace: configuration, catalog, import store, event queue and snapshots."""
