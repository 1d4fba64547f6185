"""What several commands do to nodes: probe, list, lock, start and stop."""
