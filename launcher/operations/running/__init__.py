"""Commands on what runs. They go by the containers' labels, and need no recipe."""
