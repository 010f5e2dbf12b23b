"""A TCP proxy on loopback whose connections can be cut or stalled, and whose HTTP requests can be held or answered."""

import asyncio
import itertools
from contextlib import suppress


class Proxy:
    """With several ports it balances: each connection goes to the next one that accepts it."""

    def __init__(self, *ports):
        self.ports = ports
        self._turn = itertools.count()
        self._pairs = {}
        self._cut = None
        self.flowing = asyncio.Event()
        """While it is clear, nothing passes and nothing is closed, as when a network is split."""
        self.flowing.set()
        self.intercept = None
        """An async function that sees what a client sends before the server does. It may return an answer of its own."""

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._accept, "127.0.0.1", 0)
        self.port = self._server.sockets[0].getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        return self

    async def __aexit__(self, *_):
        self._server.close()
        self.flowing.set()
        self.cut_all()

    def carries(self, port):
        """Whether the server sees one of its connections as coming from this port."""
        return any(upstream.get_extra_info("sockname")[1] == port for upstream in self._pairs)

    def cut_all(self):
        for pair in list(self._pairs.items()):
            _abort(*pair)

    async def cut_within(self, marker):
        """Cut the next answer that holds `marker`, just after it."""
        self._cut = marker, asyncio.Event()
        try:
            await self._cut[1].wait()
        finally:
            self._cut = None

    async def _accept(self, reader, client):
        first = next(self._turn) % max(len(self.ports), 1)
        for port in (*self.ports[first:], *self.ports[:first]):
            with suppress(OSError):
                answers, upstream = await asyncio.open_connection("127.0.0.1", port)
                break
        else:
            _abort(client)
            return
        self._pairs[upstream] = client
        if port not in self.ports:  # taken away while it was being connected to
            _abort(upstream, client)
        with suppress(asyncio.CancelledError):
            await asyncio.gather(self._pump(reader, upstream, client), self._pump(answers, client))
        del self._pairs[upstream]

    async def _pump(self, source, sink, client=None):
        """`client` is given for the requests' direction only."""
        with suppress(OSError):
            while data := await source.read(1 << 16):
                await self.flowing.wait()
                if client and self.intercept and (answer := await self.intercept(data)):
                    client.write(answer)
                    await source.read()  # the rest of the request, until the client closes the connection
                    break
                if not client and self._cut and self._cut[0] in data:
                    (marker, done), self._cut = self._cut, None
                    sink.write(data[: data.index(marker) + len(marker)])
                    done.set()
                    break
                sink.write(data)
                await sink.drain()
        await self.flowing.wait()
        sink.close()


def _abort(*writers):
    for writer in writers:
        writer.transport.abort()
