"""The host's side of a search."""
