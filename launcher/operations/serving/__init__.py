"""`serve`: from a request to a token, or back to the cluster as it was."""
