"""The brokers of a whole benchmark, and the queue and workers of one run."""

import sys
import tempfile
from contextlib import ExitStack, contextmanager

import kombu

from t.harness import baseline, programs
from t.harness.brokers import RabbitMQ, Redis
from t.harness.cluster import Cluster
from t.harness.process import wait_for

from .feed import AmqpFeed, RedisFeed
from .tally import Tally
from .usage import Usage

OURS, BASELINE, ORDINARY = CONTENDERS = ("ours", "0.11", "ordinary")
SCRIPT_COMMANDS = (b"EVAL", b"FCALL")
# Where bytecode is not kept, compiling would slow each start and count in the peak memory.
BYTECODE = {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": programs.HOME / "bytecode"}


class Lab(ExitStack):
    """Starts each broker when it is first needed, and ends them all on exit."""

    def __init__(self, scale, settings):
        super().__init__()
        self.scale = scale
        self.settings = settings
        self.brokers = {}

    def scaled(self, count, step=1):
        return max(1, round(count * self.scale / step)) * step

    def broker(self, name):
        if name not in self.brokers:
            folder = self.enter_context(tempfile.TemporaryDirectory())
            if name == "Redis":
                slowlog = ("--slowlog-log-slower-than", 100, "--slowlog-max-len", 100_000)
                broker = Redis(folder, durable=False, arguments=slowlog)
            else:
                broker = RabbitMQ(folder)
            self.callback(broker.teardown)
            self.brokers[name] = broker.start()
        return self.brokers[name]

    @contextmanager
    def run(self, contender, broker="redis"):
        """Take "redis", "classic" or "quorum"."""
        server = self.broker("Redis" if broker == "redis" else "RabbitMQ")
        server.reset()
        with ExitStack() as stack:
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            cluster = Cluster(server, folder, quorum=broker == "quorum")
            cluster.configure(**self.settings)
            channel = None
            if broker == "redis":
                server.client.slowlog_reset()
            else:
                channel = stack.enter_context(kombu.Connection(server.url)).channel()
                stack.callback(channel.queue_delete, cluster.queue)
            stack.callback(cluster.close)
            try:
                yield Run(contender, cluster, channel)
            except Exception:
                for worker in cluster.workers:
                    print(f"--- {worker.name()}\n{worker.logs()[-4000:]}", file=sys.stderr)
                raise


class Run:
    def __init__(self, contender, cluster, channel):
        self.contender = contender
        self.cluster = cluster
        self.broker = cluster.broker
        self.channel = channel

    def feed(self, **message):
        if self.channel is None:
            return RedisFeed(self.cluster, **message)
        return AmqpFeed(self.cluster, self.channel, **message)

    def worker(self, conf=None, sleep=0, **options):
        """Start a prefork worker with one pool process, and return it once it is idle."""
        conf = dict(conf or {})
        env = {"BENCHMARK_CONTENDER": self.contender, **BYTECODE}
        if self.contender == BASELINE:
            env.update(baseline.environment())
            # One batch to run and one to collect. With less than one it never flushes by size.
            conf.setdefault("worker_prefetch_multiplier", 2 * options["flush_every"])
            known = "flush_every", "flush_interval", "acks_late"
            options = {name: value for name, value in options.items() if name in known}
        node = self.cluster.worker(
            "--loglevel=WARNING",
            module="benchmarks.tasks",
            conf=conf,
            env=env,
            wait=False,
            work=options,
            body={"sleep": sleep},
        )
        node.container.is_ready = lambda: self.cluster.ledger.read("ready", worker=node.name())
        node.container.ready()
        if count := options.get("partitions"):
            wait_for(lambda: _owns(node) == count, "the worker to own its partitions")
        return Worker(node, Tally(self.cluster.folder, node.name()))

    def wait_until_held(self, count):
        """Wait until Redis has no message waiting, and this many unacknowledged."""
        client, queue = self.broker.client, self.cluster.queue
        wait_for(
            lambda: (client.llen(queue), client.hlen("unacked")) == (0, count),
            f"{count} messages to be held",
            timeout=300,
        )

    def check_acknowledged(self, worker, waiting=0):
        if self.channel is None:
            self.wait_until_held(waiting)
        else:
            # What a dead worker had not acknowledged returns to the queue.
            worker.process.teardown()
            wait_for(lambda: not self._declare().consumer_count, "the consumer to go")
            assert not self._declare().message_count, "messages were left unacknowledged"

    def _declare(self):
        return self.channel.queue_declare(self.cluster.queue, passive=True)

    def longest_script(self):
        """Return the milliseconds of the run's slowest Lua script, or None below 0.1."""
        entries = self.broker.client.slowlog_get(-1) if self.channel is None else ()
        scripts = (e for e in entries if e["command"].upper().startswith(SCRIPT_COMMANDS))
        return max((entry["duration"] / 1000 for entry in scripts), default=None)


def _owns(node):
    return len((node.ask("batches")["work"]["partitions"] or {}).get("owned", ()))


class Worker:
    def __init__(self, node, tally):
        self.process = node.container
        self.tally = tally
        self.usage = Usage(node)
        self.usage.wait_until_idle()

    def wait_until_run(self, count, timeout=300):
        def done():
            assert self.process.status == "running", "the worker exited"
            return self.tally.count >= count

        wait_for(done, f"{count} requests to run", timeout)
