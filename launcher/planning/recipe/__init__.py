"""What a recipe asks for, as far as that can be told without a cluster."""
