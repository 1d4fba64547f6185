"""The smallest layout that holds a model."""

from collections.abc import Callable, Collection
from dataclasses import replace

from launcher.engines.engine import Sizes
from launcher.errors import BadInput, Finding, error
from launcher.node.facts import GIB, ModelFiles
from launcher.planning.checks.model import check_model
from launcher.planning.checks.model_shape import read_shape
from launcher.planning.cluster.survey import Survey
from launcher.planning.layout.placement import NoRoom
from launcher.planning.layout.planner import make_plan
from launcher.planning.recipe.intent import Intent
from launcher.planning.recipe.secrets import Secrets

# The check passes weights that fill 90% of the GPUs. An engine that must also serve needs 80%.
_HEADROOM = 90 / 80
_MOST_STAGES = 16
_MISFITS = ("weights-too-large", "weights-tight", "heads-not-divisible", "kv-heads-not-divisible")


def smallest_layout(
    intent_with: Callable[[Sizes], Intent], files: ModelFiles, survey: Survey, only: Collection[str]
) -> Sizes:
    """The first that `serve` can place, and whose check finds nothing. Raises NoRoom."""
    padded = replace(files, sizes={name: int(n * _HEADROOM) for name, n in files.sizes.items()})
    survey = replace(survey, facts={n: replace(f, model=padded) for n, f in survey.facts.items()})
    no_room: list[NoRoom] = []
    largest: Sizes | None = None
    for sizes in _layouts(files, survey):
        try:
            intent = intent_with(sizes)
            plan = make_plan(intent, Secrets({}), survey, "0", only)
        except NoRoom as refusal:
            no_room.append(refusal)
        except BadInput:
            continue
        else:
            if not any(f.code in _MISFITS for f in check_model(intent, plan.groups, survey)):
                return sizes
            largest = max(largest or sizes, sizes, key=lambda each: each.gpus)
    if no_room and not largest:
        raise no_room[0]
    raise NoRoom(_too_large(files, largest or Sizes(), survey), *survey.problems.values())


def _layouts(files: ModelFiles, survey: Survey) -> list[Sizes]:
    """The usual ones first: TP within a node and PP across full nodes, or TP across Sparks."""
    counts, shape = [len(facts.gpus) for facts in survey.facts.values()], read_shape(files)
    per_node, total = max([1, *counts]), max(sum(counts), 1)
    layouts = [
        Sizes(tensor, pipeline)
        for tensor in range(1, max(per_node, 8) + 1)
        for pipeline in range(1, min(shape.layers or _MOST_STAGES, _MOST_STAGES) + 1)
        if tensor * pipeline <= total and (shape.heads or 8) % tensor == 0
    ]

    def order(sizes: Sizes) -> tuple[bool, int, bool, int]:
        spans_nodes = sizes.tensor > per_node > 1
        usual = sizes.tensor == per_node or (sizes.pipeline == 1 and not spans_nodes)
        return not usual, sizes.gpus, spans_nodes, sizes.pipeline

    return sorted(layouts, key=order)


def _too_large(files: ModelFiles, largest: Sizes, survey: Survey) -> Finding:
    weights = (read_shape(files).weights or 0) / GIB
    return error(
        "no-layout-fits",
        f"the weights take {weights:.0f} GiB, too much for the largest layout that is free on "
        f"{survey.cluster.name} ({largest})",
        "stop another deployment, add nodes, or serve a quantised or smaller model",
    )
