"""The forward graph: its schema, its types, and the passes that prepare it for the search."""
