from typing import TYPE_CHECKING

import typer

from launcher.cli.options import (
    ClusterOption,
    JsonOption,
    NodeOption,
    OfflineOption,
    RecipeArgument,
    SetOption,
    settings_of,
)

if TYPE_CHECKING:
    from launcher.cli.terminal import Terminal
    from launcher.operations.context import Context


def sync(
    invocation: typer.Context,
    recipe: RecipeArgument,
    cluster: ClusterOption = None,
    node: NodeOption = None,
    settings: SetOption = None,
    offline: OfflineOption = False,
    as_json: JsonOption = False,
) -> None:
    """Bring a recipe's image, weights and files to every node.

    Example: launcher sync qwen3-0.6b --node n0 --node n1
    """
    from launcher.cli.invocation import run
    from launcher.cli.views.staging import synced_as_json, synced_as_text
    from launcher.config.load import load_recipe, names_a_model
    from launcher.operations.serving.wish import Wish
    from launcher.operations.staging import sync as operation
    from launcher.planning.recipe.reading import read_intent

    async def work(context: "Context", terminal: "Terminal") -> int:
        changes = settings_of(settings, offline=offline)
        if names_a_model(recipe):
            intent = Wish(recipe, changes).intent()
        else:
            intent = read_intent(load_recipe(recipe, context.inventory, changes))
        synced = await operation.sync(context, intent, cluster, node or ())
        terminal.report(synced.left_out)
        if as_json:
            terminal.json_with_findings(synced_as_json(intent, synced))
        else:
            terminal.result(synced_as_text(intent, synced))
        return int(bool(synced.left_out))

    run(invocation, as_json, work)
