"""The nodes as they were found, and the network that joins them."""
