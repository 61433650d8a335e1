"""A mock payment provider on loopback, which records each call."""

import asyncio
from collections import Counter
from contextlib import asynccontextmanager
from math import inf
from time import monotonic

from aiohttp import web


class Provider:
    """It answers 503 while it is down, and a bare 429 to calls beyond `limit` a second."""

    def __init__(self):
        self.is_down, self.limit, self.latency = False, inf, 0.02
        self.reset()

    def reset(self):
        self.calls, self.served = [], {}
        """Each call's time and status; and for each job, the tenant, start and end of its success."""
        self.in_flight, self.most_in_flight = Counter(), Counter()
        self._tokens, self._filled_at = 0, -inf

    async def charge(self, request):
        tenant, now = request.query["tenant"], monotonic()
        if self.limit < inf:
            self._tokens = min(self.limit, self._tokens + self.limit * (now - self._filled_at))
            self._filled_at = now
        status = 503 if self.is_down else 429 if self.limit < inf and self._tokens < 1 else 200
        self.calls.append((now, status))
        if status == 200:
            self._tokens -= 1
            self.in_flight[tenant] += 1
            self.most_in_flight |= self.in_flight
            await asyncio.sleep(self.latency)
            self.in_flight[tenant] -= 1
            self.served[int(request.query["n"])] = tenant, now, monotonic()
        return web.Response(status=status)

    async def has_served(self, count, patience=240):
        """Wait for `count` jobs, or for `patience` seconds with no new one."""
        seen, deadline = -1, inf
        while len(self.served) < count and monotonic() < deadline:
            if len(self.served) > seen:
                seen, deadline = len(self.served), monotonic() + patience
            await asyncio.sleep(0.1)

    @asynccontextmanager
    async def serving(self):
        application = web.Application()
        application.router.add_post("/", self.charge)
        await (runner := web.AppRunner(application)).setup()
        await web.TCPSite(runner, "127.0.0.1", 0, backlog=1024).start()
        try:
            yield f"http://127.0.0.1:{runner.addresses[0][1]}/"
        finally:
            await runner.cleanup()
