"""Which partition a key has, and which worker a partition."""

import enum
from uuid import UUID

import pytest
from celery import Celery

from celery_batches import Batches
from celery_batches.client.routing import Router, key_bytes
from celery_batches.core.clock import ManualClock
from celery_batches.core.engine import Engine
from celery_batches.core.partitions import BRIEF, Ownership
from t.simulation.partitions import FakeLocks, LockingBroker
from t.simulation.scenario import BROKERS
from t.simulation.worker import LEASE


class Plan(enum.Enum):
    PRO = "pro"


@pytest.mark.parametrize(
    ("key", "hashed"),
    [
        ("acme", b"acme"),
        ("é", b"\xc3\xa9"),
        ("\ud800", b"\xed\xa0\x80"),
        (b"\xff", b"\xff"),
        (0, b"0"),
        (-12, b"-12"),
        (True, b"1"),
        (None, b""),
        (UUID(int=1), b"00000000-0000-0000-0000-000000000001"),
        (Plan.PRO, b"pro"),
        (("acme", (7, None), Plan.PRO), b"acme:7::pro"),
    ],
)
def test_what_is_hashed_never_changes(key, hashed):
    assert key_bytes(key) == hashed


@pytest.mark.parametrize("key", [1.5, frozenset("ab"), object(), ("a", 1.5)])
def test_a_key_with_no_stable_form_is_refused(key):
    with pytest.raises(TypeError, match="flush_key must return text"):
        key_bytes(key)


def test_a_partition_is_the_keys_crc32_modulo_their_number():
    app = Celery(broker="memory://", set_as_current=False)

    @app.task(base=Batches, name="job", lazy=False, shared=False, partitions=1000, flush_key=id)
    def job(requests):
        pass

    queue, _ = Router(job).destination("123456789")
    assert queue.name == f"job.{0xCBF43926 % 1000}"  # the check value in CRC-32's definition


class Fleet:
    PARTITIONS = 1024

    def __init__(self, broker):
        self.clock = ManualClock()
        self.broker = LockingBroker(BROKERS[broker], lambda: None)
        self.workers = {}

    def join(self):
        engine = Engine(self.clock, str)
        ownership = Ownership("a", self.clock, engine.registry, engine.settlement)
        ownership.count = ownership.existing = self.PARTITIONS
        self.workers[ownership] = FakeLocks(self.broker, self.clock)

    def in_seat(self, seat):
        return next(each for each in self.workers if each.seat == seat)

    def settle(self, seconds):
        """Let time pass, check the balance, and count how often a partition has been opened."""
        opened = 0
        for _ in range(10 * seconds):
            self.clock.now += 0.1
            for ownership, locks in self.workers.items():
                if ownership.next_round() <= self.clock.now:
                    before = set(locks.consumed)
                    ownership.go_round(locks)
                    opened += len(locks.consumed.keys() - before)
        owned = [locks.consumed for locks in self.workers.values()]
        counts = list(map(len, owned))
        assert sum(counts) == len(set().union(*owned)) == self.PARTITIONS
        assert max(counts) - min(counts) <= 1
        return opened


@pytest.mark.parametrize("broker", ["redis", "rabbitmq"])
def test_a_hundred_workers_share_evenly_and_few_partitions_move(broker):
    fleet = Fleet(broker)
    for _ in range(100):
        fleet.join()
    fleet.settle(3)
    assert fleet.settle(3) == 0
    share = fleet.PARTITIONS // 100

    fleet.join()
    assert fleet.settle(3) == share

    last = fleet.in_seat(100)
    last.close(fleet.workers.pop(last))
    assert fleet.settle(3) == share

    # The worker in the last seat takes the empty one, and so gives up its own share.
    other = fleet.in_seat(40)
    other.close(fleet.workers.pop(other))
    assert share <= fleet.settle(3) <= 2 * (share + 1)

    killed = fleet.workers.pop(fleet.in_seat(0))
    if broker == "rabbitmq":
        killed.drop()
    assert share <= fleet.settle(LEASE + 3) <= 2 * (share + 1)


def test_a_new_owner_sits_out_a_wait_that_was_too_brief_to_be_shared():
    fleet = Fleet("redis")
    fleet.join()
    ((ownership, locks),) = fleet.workers.items()
    while not ownership.go_round(locks):
        fleet.clock.now = ownership.next_round()
    assert BRIEF <= fleet.clock.now < 2 * BRIEF
