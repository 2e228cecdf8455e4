"""The event record, the semantics of actions, and the rules that apply to every event log."""
