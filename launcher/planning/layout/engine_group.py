"""The containers of one group of engines."""

from dataclasses import replace

from launcher.config.cluster import Node
from launcher.engines.engine import API_KEY, Rank
from launcher.engines.flags import has_flag, meanings, read_flags
from launcher.errors import warning
from launcher.node.record import Record
from launcher.planning.cluster.network import Network, choose_network
from launcher.planning.cluster.rails import NCCL_NAMES_ITS_NETWORK, Rails, choose_rails, network_env
from launcher.planning.layout import runtime
from launcher.planning.layout.draft import Draft, expand, template_variables
from launcher.planning.layout.placement import Placement
from launcher.planning.layout.plan import Container, Group
from launcher.planning.recipe.secrets import api_key_secrets, ray_secrets
from launcher.planning.staging.models import model_path, version_env

_RANKS_WITH_ROSTER = 8
_SERVED_NAME = "--served-model-name"


def engine_group(draft: Draft, placement: Placement) -> Group:
    nodes, role = placement.nodes, placement.pool.role
    if draft.intent.router:
        network = draft.cluster_network
    else:
        network = choose_network(nodes, draft.survey, loopback=draft.intent.backend != "ray")
    # Prefill and decode groups send to each other, even when each has a single node.
    rails = choose_rails(nodes, draft.survey, network) if role == "engine" else draft.cluster_rails
    names = {None, *(node.name for node in nodes)}
    draft.findings += (f for f in network.findings + rails.findings if f.node in names)
    if len(nodes) > placement.fewest_nodes:
        draft.findings.append(
            warning(
                "spread-wider",
                f"a group spans {len(nodes)} nodes, as no {placement.fewest_nodes} had enough "
                "free GPUs; this is slower",
                "free some GPUs, or set required_nodes to insist",
            )
        )
    shared = draft.group_record(placement.slot, nodes, placement.pool.head, placement.sizes)
    containers = (
        _engine(draft, placement, rank, shared, network, rails) for rank in range(len(nodes))
    )
    needs = draft.intent.engine.requirements(role, draft.intent.backend, placement.pool.head.args)
    return Group(tuple(containers), placement.sizes, needs)


def _engine(
    draft: Draft, placement: Placement, index: int, shared: Record, network: Network, rails: Rails
) -> Container:
    intent, seat, ports = draft.intent, placement.seats[index], draft.ports[placement.slot]
    node, facts = seat.node, draft.survey.facts[seat.node.name]
    process = placement.pool.workers if index else placement.pool.head
    link, own_rails = network.links[node.name], rails.ports[node.name]
    head_address = _meeting_address(draft, placement.nodes[0], network)
    variables = template_variables(link, head_address, index, own_rails)
    host = link.address if intent.router else draft.front_host(node, variables)
    serves = index == 0 and not intent.router
    # Every rank gets the key: SGLang's workers are servers too.
    keys = api_key_secrets(intent, draft.secrets, process.args)
    model, revision, args = _model_arguments(draft, process.args)
    model = model and facts.resolve(expand(model, variables))
    rank = Rank(
        placement.pool.role,
        index,
        len(placement.seats),
        len(seat.gpus),
        placement.sizes,
        model,
        revision,
        intent.backend,
        intent.recipe.entrypoint,
        tuple(expand(arg, variables) for arg in args),
        link.address,
        head_address,
        host,
        ports.api,
        ports.private.start,
        rdma_devices=tuple(dict.fromkeys(port.device for port in own_rails)),
        unified_memory=facts.unified_memory,
        tls=serves and draft.secrets.tls is not None,
        api_key=draft.secrets.api_key is not None and keys[API_KEY] is draft.secrets.api_key,
    )
    invocation = intent.engine.invocation(rank)
    env = network_env(node, link, own_rails)
    if rank.nodes > 1 and facts.rdma_ports and not node.nccl.ib_disable:
        env |= NCCL_NAMES_ITS_NETWORK
    binds_api = index == 0 or intent.engine.workers_bind_port
    record = replace(
        shared,
        rank=index,
        node=node.name,
        roster=shared.roster if index < _RANKS_WITH_ROSTER else (),
        address=link.address,
        host=host,
        tls=rank.tls,
        gpus=seat.gpus,
        ports=(ports.api, *ports.private) if binds_api else tuple(ports.private),
    )
    env |= version_env(intent, draft.stock)
    mounted = model if intent.model_source == "path" else None
    around = runtime.engine_runtime(
        intent.recipe, mounted, facts, seat.gpus, rdma=not node.nccl.ib_disable
    )
    invocation = replace(invocation, env={**env, **invocation.env})
    secrets = {**draft.secrets.shared, **keys}
    if intent.backend == "ray":
        last = draft.survey.deployment(intent.name).latest.get(placement.slot)
        secrets = ray_secrets(draft.secrets, last.containers if last else ()) | secrets
    spec = draft.spec(node, process, invocation, around, secrets, record, variables)
    return Container(node, spec, link, own_rails, variables, draft.recipe_dir(node))


def _model_arguments(
    draft: Draft, args: tuple[str, ...]
) -> tuple[str | None, str | None, tuple[str, ...]]:
    """The model, revision and arguments with which every rank loads one commit under one name."""
    intent = draft.intent
    if not (draft.stock and intent.model and (path := model_path(intent, draft.stock))):
        return intent.model, intent.revision, args
    if any(meanings(flag.name, [_SERVED_NAME]) for flag in read_flags(args)):
        return path, None, args
    if has_flag(args, "--config"):  # that file may give a name, and would lose to ours
        return intent.model, draft.stock.commit, args
    return path, None, (*args, _SERVED_NAME, intent.model)


def _meeting_address(draft: Draft, head: Node, network: Network) -> str:
    cluster = draft.survey.cluster
    pinned = cluster.master_ib_ip if head.name == cluster.nodes[0].name else None
    return pinned or network.links[head.name].address
