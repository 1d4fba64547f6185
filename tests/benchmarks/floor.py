"""The least that a script must do: no checks, no lock, no logs and no handling of errors.

floor.py serve|status|stop|true ADDRESS...
"""

import asyncio
import sys
import warnings
from pathlib import Path

warnings.simplefilter("ignore")
import asyncssh  # noqa: E402

COMMANDS = {
    "serve": """
        exec docker run --detach --name floor --init --network host --shm-size 16g --gpus all
        --volume ~/.cache/huggingface:/cache --user 1000:1000 --env HF_HOME=/cache
        --env VLLM_HOST_IP={fabric} --env GLOO_SOCKET_IFNAME=enp1s0f0np0
        standin test/tiny -pp {size} --nnodes {size} --node-rank {rank} {headless}
        --master-addr 10.20.0.10 --master-port 26000 --port 9000
    """,
    "status": "exec docker ps --all",
    "stop": "exec docker rm --force floor",
    "true": "true",
}


async def run(address, command, options):
    async with asyncssh.connect(address, config=None, options=options) as connection:
        await connection.run(" ".join(command.split()), check=True)


async def healthy(address):
    try:
        reader, writer = await asyncio.open_connection(address, 9000)
    except OSError:
        return False
    writer.write(b"GET /health HTTP/1.0\r\n\r\n")
    return b" 200 " in await reader.readline()


async def main(work, *addresses):
    options = asyncssh.SSHClientConnectionOptions(
        config=None,
        username="ops",
        client_keys=[asyncssh.read_private_key(Path.home() / ".ssh/id_ed25519")],
        known_hosts=asyncssh.read_known_hosts(str(Path.home() / ".ssh/known_hosts")),
        kex_algs=["curve25519-sha256"],
        encryption_algs=["aes128-gcm@openssh.com"],
        compression_algs=None,
    )

    def command(rank):
        fabric, headless = f"10.20.0.{10 + rank}", "--headless" if rank else ""
        return COMMANDS[work].format(
            rank=rank, size=len(addresses), fabric=fabric, headless=headless
        )

    await asyncio.gather(*(run(a, command(rank), options) for rank, a in enumerate(addresses)))
    while work == "serve" and not await healthy(addresses[0]):
        await asyncio.sleep(0.02)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
