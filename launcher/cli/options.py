"""Arguments and options that several commands share."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer


@dataclass(frozen=True)
class Globals:
    config: Path | None
    verbose: bool


RecipeArgument = Annotated[
    str, typer.Argument(metavar="RECIPE", help="A name or a path, with an optional :VARIANT.")
]
NameArgument = Annotated[str, typer.Argument(metavar="NAME", help="The deployment.")]
ClusterOption = Annotated[
    str | None, typer.Option("--cluster", metavar="NAME", help="The cluster to use.")
]
NodeOption = Annotated[
    list[str] | None, typer.Option("--node", metavar="NAME", help="Only this node; repeatable.")
]
SetOption = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change a key of the recipe; repeatable."),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
