"""A plan against the nodes that it is about to start on."""

from collections.abc import Iterator, Sequence
from ipaddress import ip_address

from launcher.engines.engine import API_KEY
from launcher.engines.flags import flag_value
from launcher.errors import Finding, error, info, warning
from launcher.node.facts import GIB
from launcher.node.probe import ASSUMED_GPUS
from launcher.planning.hostlist import fold
from launcher.planning.intent import Intent
from launcher.planning.plan import Container, Group, Plan
from launcher.planning.ports import port_holders
from launcher.planning.survey import Survey

# A hook may put these right, so they are judged after the hooks have run.
CURABLE = frozenset({"port-in-use", "gpu-busy", "path-missing", "cache-read-only"})


def check_launch(
    intent: Intent, plan: Plan, starting: Sequence[Group], survey: Survey
) -> list[Finding]:
    containers = [container for group in starting for container in group.containers]
    findings = [*plan.findings, *_open_api(plan), *_assumptions(plan, survey)]
    for container in containers:
        findings += _ports(container, survey)
        findings += _gpus(container, intent, survey)
        findings += _paths(container, survey)
    findings += _limits(containers, survey)
    return list(dict.fromkeys(findings))


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _open_api(plan: Plan) -> Iterator[Finding]:
    heads = [group.containers[0].spec for group in reversed(plan.groups)]
    exposed = [head.record for head in heads if not is_loopback(head.record.host)]
    if exposed and not {API_KEY, "VLLM_API_KEY"} & heads[-1].secrets.keys():
        yield warning(
            "api-without-key",
            f"all who can reach port {exposed[0].port} can use the API, as it has no key",
            "set api_key_env" + ("" if exposed[0].routed else ', or host = "127.0.0.1"'),
            node=exposed[0].node,
        )


def _assumptions(plan: Plan, survey: Survey) -> Iterator[Finding]:
    unprobed = [node for node in plan.nodes if not survey.facts[node.name].probed]
    if not unprobed:
        return
    assumed = ["free GPUs and ports", "homes under /home", "an image with no wrapper"]
    if uncounted := [node.name for node in unprobed if node.gpus is None]:
        assumed.insert(0, f"{ASSUMED_GPUS} GPUs on {fold(uncounted)}")
    if unlinked := [c.node.name for c in plan.containers if c.link.interface is None]:
        assumed.append(f"that {fold(unlinked)} can do without an interface name")
    yield warning(
        "not-probed",
        f"no node was asked, so this assumes {', '.join(assumed)}",
        "leave out --no-probe, or set gpus, ib_ip and socket_ifname in cluster.toml",
    )


def _ports(container: Container, survey: Survey) -> Iterator[Finding]:
    record = container.spec.record
    holders = port_holders(survey, record.node, record.deployment)
    for port in holders.keys() & set(record.ports):
        yield error(
            "port-in-use",
            f"port {port} is taken by {holders[port]}",
            "stop that, change port, or remove the key to get the next free port",
            node=record.node,
        )


def memory_share(intent: Intent, argv: Sequence[str]) -> float | None:
    """The share of each GPU that vLLM insists on. SGLang adapts to what is free."""
    if intent.engine.name != "vllm":
        return None
    try:
        return float(flag_value(argv, "--gpu-memory-utilization") or 0.9)
    except ValueError:
        return None


def _gpus(container: Container, intent: Intent, survey: Survey) -> Iterator[Finding]:
    record = container.spec.record
    given_up = {index for found in survey.running_on(record.node) for index in found.record.gpus}
    share = memory_share(intent, container.spec.argv)
    for gpu in survey.facts[record.node].gpus:
        if gpu.index in record.gpus and gpu.index not in given_up and gpu.busy:
            used, total = gpu.used or 0, gpu.memory or 0
            report = error if share and total - used < total * share else warning
            yield report(
                "gpu-busy",
                f"other work holds {used / GIB:.0f} of GPU {gpu.index}'s {total / GIB:.0f} GiB",
                "find it with `launcher exec -- nvidia-smi`, or lower the engine's share of memory",
                node=record.node,
            )


def _paths(container: Container, survey: Survey) -> Iterator[Finding]:
    if container.spec.record.role == "router":
        return
    node, facts = container.node.name, survey.facts[container.node.name]
    for path in facts.missing_paths:
        yield error(
            "path-missing",
            f"{path} does not exist, or the SSH user cannot see it",
            "create it there, or correct the recipe",
            node=node,
        )
    if not facts.cache.writable:
        yield warning(
            "cache-read-only",
            f"{facts.account.name} cannot write to {facts.cache.hub}",
            f"run `sudo chown -R {facts.account.name} {facts.cache.home}`, or set hf_cache_dir",
            node=node,
        )


def _limits(containers: Sequence[Container], survey: Survey) -> Iterator[Finding]:
    limited = [c for c in containers if not survey.facts[c.node.name].docker.can_raise_limits]
    if limited:
        report = warning if any(container.rails for container in limited) else info
        yield report(
            "limits-not-raised",
            f"Docker on {fold(c.node.name for c in limited)} cannot raise limits, so containers "
            "keep its own limit on locked memory",
            "for RDMA, start Docker there with an unlimited memlock" if report is warning else "",
        )
