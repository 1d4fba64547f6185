"""cluster.toml and recipe.toml as validated models."""
