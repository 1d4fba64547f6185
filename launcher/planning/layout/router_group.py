"""The container that puts several groups behind one URL."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from launcher.config.cluster import Node
from launcher.engines.engine import API_KEY, Role
from launcher.engines.flags import flag_value
from launcher.engines.routers import ROUTERS, Front, Upstream
from launcher.node.record import ROUTER
from launcher.planning.cluster.survey import Survey
from launcher.planning.layout import runtime
from launcher.planning.layout.draft import Draft, expand, template_variables
from launcher.planning.layout.placement import Placement
from launcher.planning.layout.plan import Container, Group
from launcher.planning.recipe.intent import Intent, Process


def place_router(
    intent: Intent, survey: Survey, placements: Sequence[Placement], only: Collection[str]
) -> Node:
    """The URL stays on the node that has it, wherever the groups behind it go."""
    front = survey.deployment(intent.name).front
    for node in survey.usable:
        if front and front.head.node == node.name and (not only or node.name in only):
            return node
    return placements[0].nodes[0]


def router_group(draft: Draft, process: Process, node: Node, groups: Sequence[Group]) -> Group:
    engine, ports = draft.intent.engine, draft.ports[ROUTER]
    link = draft.cluster_network.links[node.name]
    variables = template_variables(link, link.address, 0, ())
    roles: dict[str, Role] = {pool.role: pool.role for pool in draft.intent.pools}
    records = [group.record for group in groups]
    # However the engines came by their key, the router demands the same one.
    theirs = groups[0].containers[0].spec.secrets
    key = theirs.get(API_KEY) or theirs.get(engine.api_key_variable or API_KEY)
    args = [expand(arg, variables) for arg in process.args]
    chosen = flag_value(args, "--prometheus-port") or ""
    front = Front(
        [Upstream(roles[record.role], record.upstream_url, record.init_port) for record in records],
        args,
        draft.front_host(node, variables),
        ports.api,
        metrics_port=int(chosen) if chosen.isdecimal() else ports.private.start,
        tls=draft.secrets.tls is not None,
        api_key=key is not None,
    )
    record = replace(
        draft.group_record(ROUTER, [node], process, None),
        address=link.address,
        host=front.host,
        tls=front.tls,
        upstreams=tuple(group.slot for group in groups),
        ports=(front.port, front.metrics_port),
    )
    router, secrets = ROUTERS[engine.name], {API_KEY: key} if key else {}
    around = runtime.basic_runtime(draft.survey.facts[node.name])
    spec = draft.spec(node, process, router.invocation(front), around, secrets, record, variables)
    container = Container(node, spec, link, (), variables, draft.recipe_dir(node))
    return Group((container,), None, (router.requirement,))
