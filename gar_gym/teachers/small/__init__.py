"""A small flow transformer that anyone with demonstrations can train."""
