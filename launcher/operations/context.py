"""What every operation works with."""

from dataclasses import dataclass

from launcher.config.loaded import Inventory
from launcher.operations.events import Emit
from launcher.transport.fleet import Fleet


@dataclass(frozen=True)
class Context:
    inventory: Inventory
    fleet: Fleet
    emit: Emit
