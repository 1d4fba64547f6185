from typing import TYPE_CHECKING, Annotated

import typer

from launcher.cli.options import ClusterOption, JsonOption, NodeOption, RecipeArgument, SetOption

if TYPE_CHECKING:
    from launcher.cli.terminal import Terminal
    from launcher.operations.context import Context


def lock(
    invocation: typer.Context,
    recipe: RecipeArgument,
    cluster: ClusterOption = None,
    node: NodeOption = None,
    settings: SetOption = None,
    offline: Annotated[
        bool, typer.Option("--offline", help="Only pin what is there: never download or pull.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Pin a recipe's images and model, in recipe.lock beside it.

    Example: launcher lock recipes/my-model
    """
    from launcher.cli.running import run
    from launcher.cli.views.staging import lock_as_text
    from launcher.config.load import load_variants
    from launcher.operations.staging import pinning
    from launcher.planning.recipe.reading import read_intent

    async def work(context: "Context", terminal: "Terminal") -> None:
        changes = [*(settings or ()), *["offline=true"] * offline]
        variants = load_variants(recipe, context.inventory, changes)
        # Some variants, or changed ones, add to the lock. The whole recipe replaces it.
        some = bool(settings) or ":" in recipe.rpartition("/")[2]
        path, pinned = await pinning.lock(
            context, list(map(read_intent, variants)), cluster, node or (), keep_others=some
        )
        if as_json:
            findings = terminal.findings_as_json()
            terminal.json({"path": str(path), **pinned.model_dump(), "findings": findings})
        else:
            terminal.result(lock_as_text(path, pinned))

    run(invocation, as_json, work)
