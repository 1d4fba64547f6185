"""From what `serve` was given to a recipe. A Hugging Face id gets the smallest layout that fits."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from launcher.config.load import load_recipe, load_text, names_a_model, unknown_recipe
from launcher.config.loaded import LoadedRecipe
from launcher.config.model_id import deployment_name
from launcher.config.values import SCHEMA_VERSION
from launcher.config.writing import recipe_text
from launcher.engines.engine import Sizes
from launcher.engines.flags import has_flag
from launcher.errors import BadInput, Finding, warning
from launcher.node.facts import GIB, ModelFiles
from launcher.operations.cluster.choice import choose_cluster, cluster_asked_for
from launcher.operations.cluster.survey import select_nodes, survey_cluster
from launcher.operations.context import Context
from launcher.operations.events import Step
from launcher.operations.serving.model_lookup import in_own_cache, is_whole, on_the_hub
from launcher.planning.checks.model_shape import weight_bytes
from launcher.planning.cluster.survey import Survey
from launcher.planning.layout.placement import NoRoom
from launcher.planning.recipe.intent import Intent
from launcher.planning.recipe.reading import read_intent
from launcher.planning.sizing import smallest_layout

_LAYOUT_KEYS = {"tensor_parallel_size", "pipeline_parallel_size", "required_nodes", "prefill"}


@dataclass(frozen=True)
class Wish:
    """What `serve` was given."""

    reference: str
    settings: Sequence[str] = ()
    engine_args: Sequence[str] = ()
    name: str | None = None
    cluster: str | None = None
    nodes: Sequence[str] = ()

    def intent(self, **keys: Any) -> Intent:
        """For a reference that is a model. The settings go on top of these keys."""
        model = self.reference
        title = model.rpartition("/")[2]
        text = recipe_text(
            {"schema_version": SCHEMA_VERSION, "name": title, "model": model, **keys}
        )
        loaded = load_text(text, deployment_name(model), self.settings, self.engine_args)
        return read_intent(loaded, self.name)


async def recipe_to_serve(context: Context, wish: Wish, *, probe: bool) -> LoadedRecipe:
    if names_a_model(wish.reference):
        return await _recipe_for_model(context, wish, probe=probe)
    return load_recipe(wish.reference, context.inventory, wish.settings, wish.engine_args)


async def _recipe_for_model(context: Context, wish: Wish, *, probe: bool) -> LoadedRecipe:
    plain = wish.intent()
    surveys = await _surveys(context, wish, plain) if probe else []
    files = await _find_files(plain, surveys) if probe else None
    if not files and Path(wish.reference).parent.is_dir():
        raise unknown_recipe(wish.reference, context.inventory)
    if _layout_is_given(plain):
        return plain.loaded
    if not files or not (weights := weight_bytes(files.sizes)):
        why = (
            "its size is in no cache, and the hub did not tell it"
            if probe
            else "--no-probe cannot learn its size"
        )
        fix = "if it needs more, add --set tensor_parallel_size=N"
        context.emit(warning("size-unknown", f"{plain.name} gets one GPU, as {why}", fix))
        return plain.loaded

    obstacles: list[Finding] = []
    for survey in surveys:
        only = {node.name for node in select_nodes(survey.cluster.nodes, wish.nodes)}
        try:
            sizes = smallest_layout(lambda s: wish.intent(**_keys(s, plain)), files, survey, only)
        except NoRoom as refusal:
            obstacles += refusal.findings
            continue
        gpus = f"{sizes.gpus} GPUs ({sizes})" if sizes.gpus > 1 else "one GPU"
        context.emit(Step(f"{plain.model} has {weights / GIB:.1f} GiB of weights: it gets {gpus}"))
        chosen = (
            {"cluster": survey.cluster.name} if len(context.inventory.file.clusters) > 1 else {}
        )
        return wish.intent(**chosen, **_keys(sizes, plain)).loaded
    raise NoRoom(*obstacles)


def _layout_is_given(intent: Intent) -> bool:
    pool, recipe = intent.pools[0], intent.recipe
    written = bool(recipe.model_fields_set & _LAYOUT_KEYS) or recipe.resources.gpus is not None
    return written or pool.sizes != Sizes() or not pool.pipeline_is_open


def _keys(sizes: Sizes, plain: Intent) -> dict[str, Any]:
    keys = {"tensor_parallel_size": sizes.tensor, "pipeline_parallel_size": sizes.pipeline}
    if plain.engine.name != "vllm" or has_flag(plain.pools[0].head.args, "--max-model-len"):
        return keys
    # Otherwise vLLM refuses to start unless the model's longest context fits too.
    return {**keys, "flags": {"max-model-len": "auto"}}


async def _surveys(context: Context, wish: Wish, intent: Intent) -> list[Survey]:
    """The clusters that may be chosen, in the order that `auto` prefers them."""
    file = context.inventory.file
    clusters = file.named_or_all(cluster_asked_for(file, intent, wish.cluster))
    surveys = await asyncio.gather(*(survey_cluster(context, c, intent.interest) for c in clusters))
    running = [s for s in surveys if s.deployment(intent.name).alive]
    offered = [s for s in surveys if s.cluster.name in file.nccl and _has_nodes(s, wish.nodes)]
    if len(surveys) > 1 and (running or offered):
        return running or offered
    if len(surveys) > 1:
        await choose_cluster(context, intent, wish.cluster, wish.nodes)  # says why none will do
    return surveys


def _has_nodes(survey: Survey, wanted: Sequence[str]) -> bool:
    try:
        return bool(select_nodes(survey.cluster.nodes, wanted))
    except BadInput:
        return False


async def _find_files(intent: Intent, surveys: list[Survey]) -> ModelFiles | None:
    held = (facts.model for survey in surveys for facts in survey.facts.values())
    if files := next((each for each in held if each and is_whole(each)), None):
        return files
    model = intent.model or ""
    if (files := in_own_cache(model, intent.revision)) or intent.recipe.offline:
        return files
    try:
        return await asyncio.to_thread(on_the_hub, intent)
    except BadInput:
        if Path(model).parent.is_dir():
            return None  # more likely a mistyped path, which the caller reports
        raise
