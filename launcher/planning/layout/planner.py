"""Files and node facts in, a Plan out."""

from collections.abc import Collection

from launcher.node.record import ROUTER
from launcher.planning.cluster.survey import Survey
from launcher.planning.layout.draft import Draft
from launcher.planning.layout.engine_group import engine_group
from launcher.planning.layout.placement import Placement, place
from launcher.planning.layout.plan import Plan
from launcher.planning.layout.ports import Demand, assign_ports
from launcher.planning.layout.router_group import place_router, router_group
from launcher.planning.recipe.intent import Intent
from launcher.planning.recipe.secrets import Secrets
from launcher.planning.staging.images import pin_images
from launcher.planning.staging.models import model_path, take_stock


def make_plan(
    intent: Intent, secrets: Secrets, survey: Survey, launch: str, only: Collection[str] = ()
) -> Plan:
    """`launch` tells this start's containers from earlier ones; `only` limits the nodes."""
    placements = place(intent, survey, only)
    demands = [_demand(placement, intent) for placement in placements]
    router_node = place_router(intent, survey, placements, only)
    if intent.router:
        demands.append(Demand(ROUTER, False, [router_node.name], [router_node.name], 1))
    ports = assign_ports(demands, intent, survey)

    loaders = [node.name for placement in placements for node in placement.nodes]
    images = pin_images(intent, survey, [*loaders, router_node.name] if intent.router else loaders)
    stock = take_stock(intent, survey, loaders)
    draft = Draft(intent, secrets, survey, launch, ports, images, stock)
    groups = [engine_group(draft, placement) for placement in placements]
    if intent.router:
        groups.append(router_group(draft, intent.router, router_node, groups))
    findings = tuple(dict.fromkeys(draft.findings))
    return Plan(
        intent.name, survey.cluster.name, tuple(groups), findings, model_path(intent, stock)
    )


def _demand(placement: Placement, intent: Intent) -> Demand:
    names = [node.name for node in placement.nodes]
    api_nodes = names if intent.engine.workers_bind_port else names[:1]
    private = intent.engine.private_ports(placement.sizes)
    return Demand(placement.slot, intent.router is not None, api_nodes, names, private)
