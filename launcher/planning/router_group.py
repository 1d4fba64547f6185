"""The container that puts several groups behind one URL."""

from collections.abc import Sequence
from dataclasses import replace

from launcher.config.cluster import Node
from launcher.engines.engine import API_KEY, Role, host_and_port
from launcher.engines.routers import ROUTERS, Upstream
from launcher.planning import runtime
from launcher.planning.draft import ROUTER, Draft, expand, template_variables
from launcher.planning.intent import Process
from launcher.planning.plan import Container, Group
from launcher.planning.secrets import (
    api_key_secrets,
)


def router_group(draft: Draft, process: Process, node: Node, groups: Sequence[Group]) -> Group:
    router, ports = ROUTERS[draft.intent.engine.name], draft.ports[ROUTER]
    link = draft.cluster_network.links[node.name]
    variables = template_variables(link, link.address, 0, ())
    host = draft.front_host(node, variables)
    roles: dict[str, Role] = {pool.role: pool.role for pool in draft.intent.pools}
    upstreams = [
        Upstream(roles[r.role], f"http://{host_and_port(r.address, r.port)}", r.init_port)
        for r in (group.record for group in groups)
    ]
    args = [expand(arg, variables) for arg in process.args]
    invocation = router.invocation(upstreams, args, host, ports.api, ports.private.start)
    record = replace(
        draft.group_record(ROUTER, [node], process, None),
        address=link.address,
        host=host,
        tls=draft.secrets.tls is not None,
        upstreams=tuple(group.slot for group in groups),
        ports=(ports.api, *ports.private),
    )
    keys = api_key_secrets(draft.intent, draft.secrets, draft.intent.pools[0].head.args)
    secrets = {name: key for name, key in keys.items() if name == API_KEY}
    around = runtime.basic_runtime(draft.survey.facts[node.name])
    spec = draft.spec(node, process, invocation, around, secrets, record, variables)
    return Group((Container(node, spec, link, (), variables),), None, (router.requirement,))
