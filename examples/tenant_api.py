"""Make one API call for each tenant's batch, from an async body that keeps its connections."""

import asyncio
import json
import socketserver
import threading

from celery import Celery
from celery.contrib.testing.worker import start_worker

from celery_batches import Batches

app = Celery(broker="memory://", backend="cache+memory://")
app.conf.broker_transport_options = {"polling_interval": 0.01}

# Each pool process keeps its event loop, so a connection (or an httpx client) outlives a batch.
# A batch takes its tenant's out while it uses it, for batches may overlap on that loop.
connections = {}


async def call_api(tenant, users):
    reader, writer = connections.pop(tenant, None) or await asyncio.open_connection(*app.conf.api)
    writer.write(json.dumps({"tenant": tenant, "users": users}).encode() + b"\n")
    replies = json.loads(await asyncio.wait_for(reader.readline(), timeout=10))
    connections[tenant] = reader, writer  # not after an error, which may leave a reply unread
    return replies


@app.task(
    base=Batches,
    flush_every=3,
    flush_interval=0.5,
    flush_key=lambda request: request.kwargs["tenant"],
    autoretry_for=(OSError, asyncio.TimeoutError),
    retry_backoff=True,
)
async def look_up(requests):
    tenant = requests[0].kwargs["tenant"]  # a batch never mixes keys
    emails = await call_api(tenant, [request.kwargs["user"] for request in requests])
    for request, email in zip(requests, emails, strict=True):
        request.succeed(email)


class Api(socketserver.StreamRequestHandler):
    """Stands in for the remote service: a line of JSON in, a line of JSON out."""

    def handle(self):
        for count, call in enumerate(map(json.loads, self.rfile), 1):
            print(f"{call['tenant']}: call {count} on this connection, for {call['users']}")
            emails = [f"{user}@{call['tenant']}.example" for user in call["users"]]
            self.wfile.write(json.dumps(emails).encode() + b"\n")


if __name__ == "__main__":
    server = socketserver.ThreadingTCPServer(("127.0.0.1", 0), Api)
    server.daemon_threads = True
    threading.Thread(target=server.serve_forever, daemon=True).start()
    app.conf.api = server.server_address

    users = ["ann", "bo", "cy", "di"]
    results = [look_up.delay(tenant=t, user=user) for user in users for t in ("acme", "globex")]
    with start_worker(app, perform_ping_check=False):
        print(*[result.get(timeout=30, interval=0.01) for result in results], sep="\n")
