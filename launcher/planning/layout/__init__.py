"""Which container runs where, with which ports and options, and in which order."""
