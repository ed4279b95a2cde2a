"""Thousands of schedules of faults against the guarantees. See ``t.simulation``."""

import math
from dataclasses import replace

import pytest

from celery_batches.core.buffer import Buffer
from celery_batches.core.crashes import Crashes
from celery_batches.core.engine import Engine
from celery_batches.core.history import History
from celery_batches.core.partitions import Ownership
from celery_batches.core.registry import BrokerAction, Registry
from celery_batches.core.schedule import Schedule
from celery_batches.core.settlement import Settlement
from celery_batches.core.task_queue import TaskQueue
from celery_batches.core.waits import Waits
from t.simulation import partitions, world_of
from t.simulation.broker import Violation
from t.simulation.scenario import BROKERS, WEATHERS

SEEDS = {"calm": 50, "failures": 150, "killers": 150, "crashes": 150, "everything": 300}
SEEDS |= {"waits": 50, "deploys": 100, "takeovers": 250, "storms": 400}


def simulate(broker, weather, seeds):
    for seed in seeds:
        try:
            world_of(broker, weather, seed).run()
        except Exception as exc:
            kind = Violation if isinstance(exc, Violation) else RuntimeError
            raise kind(f"{exc!r}. See: python -m t.simulation {broker} {weather} {seed}") from exc


@pytest.mark.parametrize("weather", WEATHERS)
@pytest.mark.parametrize("broker", BROKERS)
def test_the_guarantees_hold(broker, weather):
    simulate(broker, weather, range(SEEDS[weather]))


@pytest.mark.parametrize("weather", partitions.WEATHERS)
@pytest.mark.parametrize("broker", ["redis", "rabbitmq"])
def test_the_guarantees_hold_with_partitions(broker, weather):
    simulate(broker, weather, range(SEEDS[weather]))


def test_a_seed_always_plays_out_alike():
    def trace(seed):
        lines = []
        world_of("sqs", "everything", seed, lambda *line: lines.append(line)).run()
        return lines

    assert trace(1) == trace(1) != trace(2)


# Each of these stands in for a method of the engine, which it is given as ``stock``.


def acks_before_the_letter_is_confirmed(stock, self, delivery, failure):
    self._owe([delivery], BrokerAction.ACK)
    stock(self, delivery, failure)


def keeps_claims_that_it_has_settled(stock, self, deliveries):
    return 2 * stock(self, deliveries)


def acks_on_the_next_connection(stock, self):
    pass


def drops_what_the_broker_refuses(stock, self, name, deliveries):
    pass


def ignores_etas(stock, self, delivery, place):
    delivery.eta = None
    return stock(self, delivery, place)


def ignores_keys(stock, self, delivery, place):
    return stock(self, delivery, place._replace(key=None))


def ignores_max_batches(stock, self, name, config):
    return stock(self, name, replace(config, rules=replace(config.rules, max_batches=math.inf)))


def overfills_batches(stock, self, limits):
    stock(self, replace(limits, size=limits.size + 1))


def lets_reruns_be_overtaken(stock, self):
    return self._busy_keys()


def blames_the_whole_batch(stock, self, alone, short_of=None):
    return Crashes(self.held + 1, self.alone + 3)


def sets_no_timers(stock, self):
    return stock(self) if stock(self) <= self.clock.now else math.inf


def never_rests(stock, self):
    return self.clock.now


def does_nothing(stock, self, *args):
    pass


def hands_back_part_of_a_partition(stock, self, deliveries, action):
    if claimed := self._registry.release(deliveries):
        self.owed[action] += claimed


def unlocks_during_a_run(stock, self, queues):
    return []


def opens_at_once(stock, self, *args):
    for partition in self.owned.values():
        partition.opens_at = -math.inf
    return stock(self, *args)


def forgets_retries(stock, self, delivery, in_broker):
    note = stock(self, delivery, in_broker)
    return note and note._replace(retries=0)


def fetches_nothing_past_a_wait(stock, self, share, *args):
    return share


def keeps_what_it_has(stock, self):
    return stock(self) | {each.number for each in self.owned.values()}


@pytest.mark.parametrize(
    ("owner", "method", "fault", "weather", "guarantee"),
    [
        (
            Settlement,
            "dead_letter",
            acks_before_the_letter_is_confirmed,
            "failures",
            "nothing lost",
        ),
        (Registry, "release", keeps_claims_that_it_has_settled, "calm", "settled once"),
        (Settlement, "lose_claims", acks_on_the_next_connection, "crashes", "no stale ack"),
        (Settlement, "put_back", drops_what_the_broker_refuses, "failures", "wedged|stranded"),
        (Engine, "place", ignores_etas, "calm", "not before its ETA"),
        (Engine, "place", ignores_keys, "calm", "a batch has one key"),
        (Engine, "configure", ignores_max_batches, "calm", "max_batches"),
        (Buffer, "set_limits", overfills_batches, "calm", "no batch exceeds its size"),
        (Schedule, "blocked", lets_reruns_be_overtaken, "failures", "a key runs in order"),
        (Crashes, "after_crash", blames_the_whole_batch, "killers", "only killers are blamed"),
        (Engine, "next_look", sets_no_timers, "calm", "never wedged"),
        (Engine, "next_look", never_rests, "calm", "nothing spins"),
        (Settlement, "_owe", hands_back_part_of_a_partition, "storms", "in order|never wedged"),
        (Ownership, "_deliveries", unlocks_during_a_run, "deploys", "one owner|no stale ack"),
        (Ownership, "_wanted", keeps_what_it_has, "deploys", "shared evenly"),
        (Ownership, "_open", opens_at_once, "takeovers", "rate limit|inside a wait"),
        (Waits, "learn", does_nothing, "deploys", "inside a wait|while paused|rate limit"),
        (Engine, "pause_key", does_nothing, "waits", "no run inside a wait"),
        (History, "look_up", forgets_retries, "deploys", "retries are counted"),
        (TaskQueue, "past_waiting", fetches_nothing_past_a_wait, "waits", "holds up no other"),
    ],
)
def test_a_broken_engine_is_caught(monkeypatch, owner, method, fault, weather, guarantee):
    stock = getattr(owner, method)
    monkeypatch.setattr(owner, method, lambda *args, **kwargs: fault(stock, *args, **kwargs))
    with pytest.raises(Violation, match=f"({guarantee}).* rabbitmq {weather} [0-9]+$"):
        simulate("rabbitmq", weather, range(SEEDS[weather]))
