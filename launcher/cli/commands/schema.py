import json
from typing import Annotated, Literal

import typer

from launcher.cli.options import JsonOption


def schema(
    file: Annotated[
        Literal["recipe", "cluster"],
        typer.Argument(metavar="[recipe|cluster]", help="Which of the two files."),
    ] = "recipe",
    _as_json: JsonOption = False,
) -> None:
    """Print the JSON Schema of recipe.toml or cluster.toml.

    Example: launcher schema recipe > recipe.schema.json
    """
    from launcher.config.schema import cluster_schema, recipe_schema

    print(json.dumps(recipe_schema() if file == "recipe" else cluster_schema(), indent=2))
