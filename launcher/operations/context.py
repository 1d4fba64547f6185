"""What every operation works with."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

from launcher.config.loaded import Inventory
from launcher.errors import ClusterFailure, Finding, errors_in
from launcher.operations.events import Emit
from launcher.transport.fleet import Fleet


@dataclass(frozen=True)
class Context:
    inventory: Inventory
    fleet: Fleet
    emit: Emit


def enforce(
    context: Context, findings: Iterable[Finding], *, force: bool, later: Collection[str] = ()
) -> None:
    """Reports all findings at once, and stops at an error. Those in `later` are not yet due."""
    due = [finding for finding in findings if finding.code not in later]
    if force:
        due = [replace(f, severity="warning") if f.severity == "error" else f for f in due]
    for finding in due:
        if finding.severity != "error":
            context.emit(finding)
    if errors := errors_in(due):
        raise ClusterFailure(*errors)
