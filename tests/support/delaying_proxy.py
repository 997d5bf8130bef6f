"""Forwards a loopback port to another, and holds back all that clients send. Prints how each piece starts.

python delaying_proxy.py PORT TARGET_PORT DELAY_S
"""

import asyncio
import sys
from contextlib import closing, suppress


async def forward(reader, writer, delay_s):
    """Pieces are delayed side by side, so this adds latency and takes no bandwidth."""
    loop = asyncio.get_running_loop()
    with closing(writer), suppress(OSError):
        while data := await reader.read(1 << 20):
            if delay_s:
                print(data[:8], flush=True)
                loop.call_later(delay_s, writer.write, data)
            else:
                writer.write(data)


async def serve(port, target, delay_s):
    async def connect(reader, writer):
        back, onward = await asyncio.open_connection("127.0.0.1", target)
        await asyncio.gather(forward(reader, onward, delay_s), forward(back, writer, 0))

    await (await asyncio.start_server(connect, "127.0.0.1", port)).serve_forever()


if __name__ == "__main__":
    asyncio.run(serve(int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3])))
