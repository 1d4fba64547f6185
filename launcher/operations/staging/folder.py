"""Sending a recipe's files to the nodes."""

import asyncio
import hashlib
import io
import tarfile
import tempfile
from collections.abc import Sequence
from typing import IO

from launcher.errors import BadInput, ClusterFailure, error
from launcher.node import staging
from launcher.operations.context import Context
from launcher.operations.events import Step
from launcher.planning.cluster.survey import Survey
from launcher.planning.hostlist import fold
from launcher.planning.layout import runtime
from launcher.planning.recipe.intent import Intent
from launcher.transport.fanout import every


async def send_folder(
    context: Context, intent: Intent, survey: Survey, nodes: Sequence[str]
) -> None:
    async def send(node: str) -> None:
        path, sent = runtime.recipe_folder(survey.facts[node], intent.files.digest), 0
        command = staging.unpack_folder(path, size)
        async with context.fleet.stream(survey.nodes[node], command) as stream:
            while sent < size:
                archive.seek(sent)
                await stream.write(chunk := archive.read(2**18))
                sent += len(chunk)
            reply = await stream.wait()
        if not reply.ok:
            raise ClusterFailure(
                error(
                    "folder-not-sent",
                    f"the recipe's files could not be written to {path}",
                    "check that the SSH user can write there, and that the disk has room",
                    node=node,
                    evidence=reply.last_lines(),
                )
            )

    context.emit(Step(f"sending the recipe's files to {fold(nodes)}"))
    with tempfile.TemporaryFile() as archive:
        size = await asyncio.to_thread(_pack, intent, archive)
        await every(nodes, send)


def _pack(intent: Intent, archive: IO[bytes]) -> int:
    """The folder is named by its content, so it must still be what was read."""
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for file in intent.files.files:
            path = intent.loaded.folder / file.name
            content = path.read_bytes() if path.is_file() else b""
            if hashlib.sha256(content).hexdigest() != file.sha256:
                message = f"{file.name} changed while the command ran"
                raise BadInput(error("folder-changed", message, "run it again", where=str(path)))
            member = tarfile.TarInfo(file.name)
            member.size, member.mode = len(content), 0o755 if file.executable else 0o644
            tar.addfile(member, io.BytesIO(content))
    return archive.tell()
