import logging
import os
import tempfile

import pytest

from t.harness import scheduling
from t.harness.brokers import Kafka, RabbitMQ, Redis, SharedRabbitMQ, Sqs
from t.harness.cluster import Cluster
from t.harness.postgres import Postgres
from t.harness.proxy import Proxy

REDIS = os.environ.get("T_REDIS", "redis-server")
FORKS = os.environ.get("T_FORK") != "0"
_SHARED = pytest.StashKey()


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="the unit tests and a core on Redis")


@pytest.hookimpl(tryfirst=True)  # pytest-xdist reads the groups in the same hook.
def pytest_collection_modifyitems(config, items):
    if config.getoption("quick"):
        config.hook.pytest_deselected(items=[i for i in items if not scheduling.is_quick(i)])
        items[:] = filter(scheduling.is_quick, items)
    if hasattr(config, "workerinput"):
        scheduling.arrange(items)


@pytest.fixture(autouse=True)
def _log_level():
    """Celery's embedded worker raises it, which would hide warnings from every later test."""
    level = logging.root.level
    yield
    logging.root.setLevel(level)


def _serve(broker):
    try:
        yield broker.start()
    finally:
        broker.teardown()


@pytest.fixture(scope="session")
def redis(tmp_path_factory):
    yield from _serve(Redis(tmp_path_factory.mktemp("redis"), REDIS))


@pytest.fixture(scope="session")
def valkey(tmp_path_factory):
    yield from _serve(Redis(tmp_path_factory.mktemp("valkey"), "valkey-server"))


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node):
    """Start one RabbitMQ for all of pytest-xdist's processes, for it is slow to start."""
    config = node.config
    if config.getoption("quick"):
        return
    if _SHARED not in config.stash:
        folder = tempfile.TemporaryDirectory(prefix="rabbitmq-")
        vhosts = [f"gw{n}" for n in range(len(config.getoption("tx")))]
        server = config.stash[_SHARED] = RabbitMQ(folder.name, vhosts=vhosts)
        config.add_cleanup(folder.cleanup)
        config.add_cleanup(server.teardown)
        server.start()
    node.workerinput["rabbitmq"] = config.stash[_SHARED].port, config.stash[_SHARED].container.env


@pytest.fixture(scope="session")
def own_rabbitmq(tmp_path_factory):
    """For tests that restart it."""
    yield from _serve(RabbitMQ(tmp_path_factory.mktemp("rabbitmq")))


@pytest.fixture(scope="session")
def rabbitmq(request):
    if shared := getattr(request.config, "workerinput", {}).get("rabbitmq"):
        return SharedRabbitMQ(*shared)
    return request.getfixturevalue("own_rabbitmq")


@pytest.fixture(scope="session")
def sqs(tmp_path_factory):
    yield from _serve(Sqs(tmp_path_factory.mktemp("sqs")))


@pytest.fixture(scope="session")
def kafka(tmp_path_factory):
    yield from _serve(Kafka(tmp_path_factory.mktemp("kafka")))


@pytest.fixture(scope="session")
def postgres(tmp_path_factory):
    yield from _serve(Postgres())


@pytest.fixture(scope="session")
def _backend(tmp_path_factory):
    yield from _serve(Redis(tmp_path_factory.mktemp("backend"), REDIS))


@pytest.fixture
def backend(_backend, cluster):
    """A Redis of its own, set as the cluster's result backend."""
    _backend.reset()
    cluster.configure(result_backend=_backend.url)
    return _backend


@pytest.fixture
def broker():
    """The broker's name. Tests parametrize it with ``t.harness.marks.on``."""
    return "redis"


@pytest.fixture
def cluster(request, broker, tmp_path):
    server = request.getfixturevalue("rabbitmq" if broker == "quorum" else broker)
    server.reset()
    forks = FORKS and not request.node.get_closest_marker("unforked")
    cluster = Cluster(server, tmp_path, quorum=broker == "quorum", forks=forks)
    yield cluster
    cluster.close()
    for worker in cluster.workers:
        print(f"--- {worker.name()}\n{worker.logs()[-6000:]}")


@pytest.fixture
def proxy(cluster):
    proxy = Proxy(cluster.broker.port)
    yield proxy
    proxy.close()


@pytest.fixture
def no_parking(cluster):
    cluster.configure(batches_park_after=None)
