"""Whole processes, timed in turn on a test cluster. Run them with scripts/benchmark."""
