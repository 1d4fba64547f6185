"""The shipped recipes, planned on paper for the hardware that they name."""

from launcher.config.load import load_inventory, load_variants
from launcher.config.places import shipped_recipes
from launcher.planning.layout.planner import make_plan
from launcher.planning.recipe.reading import read_intent
from launcher.planning.recipe.secrets import read_secrets
from tests.paper import survey_of

FILES = sorted(shipped_recipes().glob("*/recipe.toml"))


def plan_on(loaded, *gpus):
    intent = read_intent(loaded)
    return make_plan(intent, read_secrets(intent, {}), survey_of(*gpus), "1")


def shipped_plans():
    inventory = load_inventory(shipped_recipes().parent / "cluster.toml")
    plans = {}
    for path in FILES:
        gpus = (1, 1) if "DGX Spark" in path.read_text().splitlines()[0] else (8, 8)
        for loaded in load_variants(str(path), inventory):
            plans[f"{loaded.name}:{loaded.variant}"] = plan_on(loaded, *gpus)
    return plans
