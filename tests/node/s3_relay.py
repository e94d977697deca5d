"""`python -m tests.node.s3_relay FILE` runs an S3 server that the node's pods can reach.

Must run in the node's network namespace. Writes the AWS_* environment variables for the server to
FILE as JSON, and serves until killed.
"""

import asyncio
import json
import sys
from contextlib import closing, suppress
from pathlib import Path

from tests.node.isolation import NODE_ADDRESS
from tests.support.s3 import S3Server


async def copy_stream(reader, writer):
    with closing(writer), suppress(OSError):
        while data := await reader.read(2**16):
            writer.write(data)
            await writer.drain()


async def relay(server, write_environment):
    """Forward connections from NODE_ADDRESS to `server`, which listens only on loopback."""

    async def connect(from_pod, to_pod):
        from_server, to_server = await asyncio.open_connection("127.0.0.1", server.port)
        await asyncio.gather(copy_stream(from_pod, to_server), copy_stream(from_server, to_pod))

    listener = await asyncio.start_server(connect, NODE_ADDRESS, 0)
    endpoint = f"http://{NODE_ADDRESS}:{listener.sockets[0].getsockname()[1]}"
    write_environment(json.dumps(server.get_environment() | {"AWS_ENDPOINT_URL": endpoint}))
    await listener.serve_forever()


if __name__ == "__main__":
    with S3Server() as s3_server:
        asyncio.run(relay(s3_server, Path(sys.argv[1]).write_text))
