"""Which of Celery's signal handlers a shutdown may postpone."""

import signal
from types import SimpleNamespace

import pytest
from celery.apps import worker as program
from celery.worker import state

from celery_batches.compat.consumer import wrap_cold_signals

SIGNALS = signal.SIGINT, signal.SIGQUIT, signal.SIGTERM


@pytest.fixture(autouse=True)
def restored(monkeypatch):
    monkeypatch.setattr(state, "should_stop", None)
    before = {number: signal.getsignal(number) for number in SIGNALS}
    yield
    for number, handler in before.items():
        signal.signal(number, handler)


def newly_wrapped():
    before = {number: signal.getsignal(number) for number in SIGNALS}
    wrap_cold_signals(print)
    return [number for number in SIGNALS if signal.getsignal(number) is not before[number]]


def test_an_embedded_workers_host_keeps_its_handlers():
    signal.signal(signal.SIGQUIT, lambda *_: None)
    assert newly_wrapped() == []


def test_sigquit_is_wrapped_once_and_sigint_only_after_the_first_ctrl_c(monkeypatch):
    monkeypatch.setattr(program, "safe_say", lambda *_: None)
    monkeypatch.setattr(program, "active_thread_count", lambda: 2, raising=False)  # for 5.2
    worker = SimpleNamespace(hostname="w1")
    program.install_worker_term_handler(worker)
    program.install_worker_term_hard_handler(worker)
    program.install_worker_int_handler(worker)
    assert newly_wrapped() == [signal.SIGQUIT]
    assert newly_wrapped() == []
    signal.getsignal(signal.SIGINT)(signal.SIGINT, None)
    assert newly_wrapped() == [signal.SIGINT]
