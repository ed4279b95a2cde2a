"""Private brokers on loopback ports. Each keeps its messages through a restart."""

import itertools
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import amqp
import kombu
import psutil
import redis
from pytest_celery import CeleryTestBroker

from . import programs
from .process import LocalProcess, free_port, listening, wait_for

#: The harness's batch tasks, whose dead-letter queues have the same names in every test.
TASKS = "batch", "other"
#: One scheduler that does not spin while it waits, for the cores are shared with many workers.
ERLANG_ARGUMENTS = "+S 1:1 +sbwt none +sbwtdcpu none +sbwtdio none"


class Broker(CeleryTestBroker):
    """What the tests ask of any broker."""

    url: str
    options = {}  # broker_transport_options

    def start(self):
        self.container.celeryconfig = {"url": self.url, "host_url": self.url}
        self.container.start().ready()
        return self

    def stop(self):
        self.container.kill("SIGTERM")
        self.container.wait()

    def reset(self):
        """Make the broker fit for the next test."""
        if self.container.status != "running":
            self.start()
        self.container.kill("SIGCONT")

    def connect(self):
        return kombu.Connection(self.url, transport_options=dict(self.options))

    def depth(self, queue):
        """Count the messages that wait in a queue."""
        with self.connect() as connection:
            try:
                return connection.default_channel.queue_declare(queue, passive=True).message_count
            except connection.channel_errors:
                return 0

    def held(self, queue):
        """Count the delivered, unacknowledged messages."""
        raise NotImplementedError


class Redis(Broker):
    def __init__(self, folder, program="redis-server", *, durable=True, arguments=()):
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}/0"
        self.client = redis.Redis(connection_pool=redis.ConnectionPool.from_url(self.url))
        command = [programs.find(program), "--bind", "127.0.0.1", "--port", self.port]
        command += ["--dir", folder, "--save", "", "--appendonly", "yes" if durable else "no"]
        # Redis writes its log before it replies, so killing the process loses nothing.
        command += ["--appendfsync", "no", *arguments]
        super().__init__(LocalProcess(program, command, folder, ready=self.answers))

    def answers(self):
        try:
            return self.client.ping()
        except redis.ConnectionError:
            return False

    def reset(self):
        super().reset()
        self.client.flushall()

    def depth(self, queue):
        lists = self.client.scan_iter(f"*{queue}*", _type="list")
        return sum(self.client.llen(key) for key in lists if b"celery-batches:" not in key)

    def held(self, queue=None):
        return sum(self.client.hlen(key) for key in self.client.keys("*unacked") if self._hash(key))

    def multiply(self, queue, count):
        """Make copies of a queue's one message, which is faster than publishing."""
        self.client.lpush(queue, *[self.client.lindex(queue, 0)] * (count - 1))

    def _hash(self, key):
        return self.client.type(key) == b"hash"


class RabbitMQ(Broker):
    vhost = "/"

    def __init__(self, folder, config="", vhosts=()):
        folder = Path(folder)
        self.scripts, prefix = programs.rabbitmq()
        self.port, epmd_port = free_port(), free_port()
        self.url = f"amqp://guest:guest@127.0.0.1:{self.port}//"
        (folder / "plugins").write_text("[].")
        if vhosts:
            (folder / "definitions.json").write_text(json.dumps(_definitions(["/", *vhosts])))
            config += f"load_definitions = {folder / 'definitions.json'}\n"
        (folder / "rabbitmq.conf").write_text(
            f"listeners.tcp.1 = 127.0.0.1:{self.port}\n"
            "distribution.listener.interface = 127.0.0.1\n"
            f"log.console = true\nlog.file = false\n{config}"
        )
        env = {
            "HOME": folder,
            "PATH": f"{prefix / 'bin'}{os.pathsep}{os.environ['PATH']}",
            "ERL_EPMD_PORT": epmd_port,
            "RABBITMQ_NODENAME": f"rabbit{self.port}@localhost",
            "RABBITMQ_DIST_PORT": free_port(),
            "RABBITMQ_MNESIA_BASE": folder / "data",
            "RABBITMQ_LOG_BASE": folder / "log",
            "RABBITMQ_ENABLED_PLUGINS_FILE": folder / "plugins",
            "RABBITMQ_CONFIG_FILE": folder / "rabbitmq.conf",
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": ERLANG_ARGUMENTS,
            "RABBITMQ_CTL_ERL_ARGS": ERLANG_ARGUMENTS,
        }
        # Left to itself RabbitMQ starts an epmd that outlives it.
        self.epmd = LocalProcess(
            "epmd",
            ["env", "epmd", "-address", "127.0.0.1", "-port", epmd_port],
            folder,
            env=env,
            ready=lambda: listening(epmd_port),
        )
        command = [self.scripts / "rabbitmq-server"]
        super().__init__(
            LocalProcess("rabbitmq", command, folder, env=env, ready=self.answers, cwd=folder)
        )

    def answers(self):
        return listening(self.port)

    def start(self):
        if self.epmd.status != "running":
            self.epmd.start().ready()
        return super().start()

    def stop(self):
        # The script is a shell that may end before the Erlang machine does.
        children = self.container.children()
        super().stop()
        wait_for(lambda: not any(map(_alive, children)), "RabbitMQ to stop")

    def reset(self):
        super().reset()
        self.delete_task_queues()

    def delete_task_queues(self):
        with self.connect() as connection:
            for name in (f"{task}.{kind}" for task in TASKS for kind in ("dead", "crashes")):
                connection.default_channel.queue_delete(name)
            for task in *TASKS, "work":
                _delete_own_queues(connection.default_channel, task)

    def restart(self):
        self.stop()
        self.start()

    def ctl(self, *arguments):
        command = [self.scripts / "rabbitmqctl", "-q", *arguments]
        # Linux shares the cores out by session, and pytest's one session has all its processes.
        done = subprocess.run(
            command, env=self.container.env, capture_output=True, text=True, start_new_session=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    def held(self, queue):
        rows = self.ctl(
            "list_queues", "-p", self.vhost, "name", "messages_unacknowledged"
        ).splitlines()
        return sum(int(row.split()[1]) for row in rows if row.split()[0] == queue)

    def teardown(self):
        super().teardown()
        self.epmd.teardown()


class SharedRabbitMQ(RabbitMQ):
    """A virtual host of a RabbitMQ that another process runs. It may not be stopped."""

    def __init__(self, port, env):
        self.scripts, _ = programs.rabbitmq()
        self.port, self.vhost = port, os.environ["PYTEST_XDIST_WORKER"]
        self.url = f"amqp://guest:guest@127.0.0.1:{port}/{self.vhost}"
        Broker.__init__(self, SimpleNamespace(env=env))

    def reset(self):
        self.delete_task_queues()


def _delete_own_queues(channel, task):
    channel.queue_delete(f"{task}.workers")
    for kind in "parked", "parked-high":
        for seconds in (32768 >> shift for shift in range(0, 16, 2)):
            if not _delete_if_there(channel, f"{task}.{kind}.{seconds}"):
                break
    for number in itertools.count():
        if not _delete_if_there(channel, f"{task}.{number}"):
            break


def _delete_if_there(channel, queue):
    try:
        channel.queue_declare(queue, passive=True)
    except amqp.NotFound:
        return False
    channel.queue_delete(queue)
    return True


def _definitions(vhosts):
    allowed = {"user": "guest", "configure": ".*", "write": ".*", "read": ".*"}
    return {
        "users": [{"name": "guest", "password": "guest", "tags": "administrator"}],
        "vhosts": [{"name": name} for name in vhosts],
        "permissions": [{"vhost": name, **allowed} for name in vhosts],
    }


def _alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Kafka(Broker):
    """librdkafka's mock cluster, which lives in a client."""

    options = {
        "wait_time_seconds": 1,
        "kafka_consumer_config": {"session.timeout.ms": 3000, "heartbeat.interval.ms": 500},
    }
    _SERVE = (
        "import confluent_kafka, time;"
        "client = confluent_kafka.Producer({'test.mock.num.brokers': 1});"
        "print('port', *(b.port for b in client.list_topics().brokers.values()), flush=True);"
        "time.sleep(1e6)"
    )

    def __init__(self, folder):
        process = LocalProcess("kafka", [sys.executable, "-c", self._SERVE], folder)
        process.is_ready = lambda: re.search(r"^port (\d+)$", process.logs(), re.M)
        super().__init__(process)

    def start(self):
        self.port = int(self.container.start().ready()[1])
        self.url = f"confluentkafka://127.0.0.1:{self.port}"
        return self


class Sqs(Broker):
    """moto's server. It keeps nothing through a restart."""

    options = {"is_secure": False, "region": "us-east-1", "wait_time_seconds": 1}

    def __init__(self, folder):
        import boto3

        os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
        self.port = free_port()
        self.url = f"sqs://testing:testing@127.0.0.1:{self.port}"
        self.client = boto3.client(
            "sqs",
            endpoint_url=f"http://127.0.0.1:{self.port}",
            region_name="us-east-1",
            aws_access_key_id="testing",
            aws_secret_access_key="testing",
        )
        command = [
            sys.executable,
            "-m",
            "t.harness.moto_server",
            "-H",
            "127.0.0.1",
            "-p",
            self.port,
        ]
        super().__init__(LocalProcess("moto", command, folder, ready=lambda: listening(self.port)))

    def reset(self):
        super().reset()
        for url in self.client.list_queues().get("QueueUrls", ()):
            if url.endswith(("-dead", *(f"/{task}.fifo" for task in TASKS))):
                self.client.delete_queue(QueueUrl=url)

    def _count(self, queue, attribute):
        url = self.client.get_queue_url(QueueName=queue)["QueueUrl"]
        reply = self.client.get_queue_attributes(QueueUrl=url, AttributeNames=[attribute])
        return int(reply["Attributes"][attribute])

    def depth(self, queue):
        return self._count(queue, "ApproximateNumberOfMessages")

    def held(self, queue):
        return self._count(queue, "ApproximateNumberOfMessagesNotVisible")


def rabbitmq_with_timeout(folder, milliseconds):
    """Return a RabbitMQ that has this consumer timeout, and looks at it often."""
    (folder / "advanced.config").write_text("[{rabbit, [{channel_tick_interval, 300}]}].")
    server = RabbitMQ(folder, f"consumer_timeout = {milliseconds}\n")
    server.container.env["RABBITMQ_ADVANCED_CONFIG_FILE"] = str(folder / "advanced.config")
    return server
