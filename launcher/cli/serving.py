"""What `serve` shows: a dry run, or the URL and how to use it."""

import shlex
import sys
from dataclasses import replace
from functools import partial

from launcher.cli.terminal import Terminal
from launcher.cli.views.deployment import curl_example, deployment_as_json
from launcher.cli.views.output import show_log_line
from launcher.cli.views.plan import plan_as_json, plan_as_script
from launcher.errors import errors_in, warning
from launcher.operations.access import tunnel_needed
from launcher.operations.context import Context
from launcher.operations.logs import LogQuery, logs
from launcher.operations.preparation import Request, rehearse
from launcher.operations.rollout import shell_word
from launcher.operations.serve import Served, serve


async def show_dry_run(
    context: Context, terminal: Terminal, request: Request, *, probe: bool
) -> int:
    # A dry run needs no secret's value.
    unset = (replace(finding, severity="warning") for finding in request.secrets.findings)
    terminal.report([*request.intent.findings, *unset])
    rehearsal = await rehearse(context, request, probe=probe)
    terminal.report(rehearsal.findings)
    if terminal.as_json:
        terminal.json({**plan_as_json(rehearsal.plan), "findings": terminal.findings_as_json()})
    else:
        ssh = {n.name: (await context.fleet.endpoint(n)).ssh_argv for n in rehearsal.plan.nodes}
        script = plan_as_script(rehearsal, ssh)
        # A shell must get every byte; a terminal must not.
        (terminal.result if sys.stdout.isatty() else print)(script)
    return 1 if errors_in(rehearsal.findings) and not request.force else 0


async def serve_and_show(context: Context, terminal: Terminal, request: Request) -> None:
    served = await serve(context, request)
    status = served.status
    if status.state != "ready":
        terminal.say(f"{status.name} is starting: see `launcher status {shell_word(status.name)}`")
    else:
        terminal.say(f"{status.name} is ready", "bold green")
        if not terminal.as_json:
            terminal.result(status.url or "")
        await _show_how_to_use(context, terminal, request, served)
    if terminal.as_json:
        terminal.json({**deployment_as_json(status), "findings": terminal.findings_as_json()})
    if request.show_logs:
        show = partial(show_log_line, as_json=terminal.as_json, timestamps=False, flush=True)
        query = LogQuery(follow=True, tail=0 if request.wait else None)
        await logs(context, status.name, status.cluster, query, show)


async def _show_how_to_use(
    context: Context, terminal: Terminal, request: Request, served: Served
) -> None:
    url, recipe = served.status.url or "", request.intent.recipe
    if tunnel := await tunnel_needed(context, served):
        terminal.emit(
            warning(
                "url-unreachable",
                f"this machine cannot reach {url}; through a tunnel it is {tunnel.url}",
                shlex.join(tunnel.argv),
                node=served.node.name,
            )
        )
        url = tunnel.url
    if not terminal.as_json:
        ca = str(recipe.tls.ca) if recipe.tls and recipe.tls.ca else None
        terminal.say(f"\nlauncher chat {shell_word(served.status.name)}\n")
        terminal.say(curl_example(url, served.status.model, recipe.api_key_env, ca))
