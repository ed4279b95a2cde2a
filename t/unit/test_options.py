from datetime import timedelta

import pytest
from celery import Celery, Task
from celery.exceptions import ImproperlyConfigured

from celery_batches import Batches, LeaseMixin, PauseKey, SimpleRequest
from celery_batches.options import Options, Settings


def task_with(conf=(), base=Batches, **options):
    app = Celery(broker="memory://", set_as_current=False)
    app.conf.update(conf)

    @app.task(name="job", base=base, shared=False, lazy=False, **options)
    def job(requests):
        pass

    return job


@pytest.mark.parametrize(
    ("name", "given", "read"),
    [
        ("flush_every", "50", 50),
        ("flush_every", 50.0, 50),
        ("flush_interval", 0, 0),
        ("flush_interval", " 0.5 ", 0.5),
        ("flush_interval", timedelta(minutes=1), 60),
        ("isolate_failures", "true", True),
        ("reschedule_on_shutdown", "0", False),
        ("lease", None, None),
        ("key_rate_limit", "30/m", 0.5),
        ("key_rate_limit", 4, 4),
    ],
)
def test_a_good_value_is_converted(name, given, read):
    assert getattr(Options.of(task_with(**{name: given})), name) == read


@pytest.mark.parametrize(
    ("name", "given"),
    [
        *[("flush_every", bad) for bad in (0, -1, 2.5, True, None, "ten", 10**400)],
        *[("flush_interval", bad) for bad in (-1, None, float("nan"), "inf", [1])],
        ("flush_key", "tenant"),
        ("weigh", lambda: 1),
        ("flush_weight", 0),
        ("isolate_failures", "maybe"),
        ("lease", 0),
        *[("partitions", bad) for bad in (0, 1.5, True, "many")],
        *[
            ("key_rate_limit", bad)
            for bad in (0, "0/s", "-1/s", "10/d", "fast", "inf/s", [1], True)
        ],
        ("shutdown_grace", timedelta(seconds=-1)),
    ],
)
def test_a_bad_value_is_refused_by_task_option_and_value(name, given):
    with pytest.raises(ImproperlyConfigured) as refusal:
        Options.of(task_with(**{name: given}))
    assert f"'job': {name} must be" in str(refusal.value)
    assert repr(given) in str(refusal.value)


@pytest.mark.parametrize(
    ("given", "needed"),
    [
        ({"flush_key": None}, "flush_key"),
        ({"acks_late": False}, "acks_late"),
        ({"lease": None}, "a lease"),
        ({"lease_max": 600}, "lease_max=None"),
        ({"max_batches_per_key": 2}, "max_batches_per_key=1"),
    ],
)
def test_partitions_are_refused_beside_what_would_break_their_order(given, needed):
    with pytest.raises(ImproperlyConfigured, match=f"'job': partitions needs {needed}$"):
        Options.of(task_with(**{"partitions": 4, "flush_key": lambda r: r.id, **given}))


def test_the_setting_for_partitions_orders_the_tasks_with_keys_and_leaves_the_others():
    conf = {"batches_partitions": 4}
    keyed = Options.of(task_with(conf, flush_key=lambda r: r.id))
    plain = Options.of(task_with(conf))
    assert (keyed.partitions, keyed.max_batches_per_key) == (4, 1)
    assert (plain.partitions, plain.max_batches_per_key) == (None, None)


def test_a_pause_is_seconds_as_a_number_as_text_or_as_a_timedelta():
    assert [PauseKey(each).seconds for each in (0, "2.5", timedelta(minutes=1))] == [0, 2.5, 60]
    for bad in (-1, None, True, "soon", float("inf"), float("nan")):
        with pytest.raises(ValueError, match=f"PauseKey takes seconds.*not {bad!r}"):
            PauseKey(bad)


def test_the_instance_wins_over_the_class_and_that_over_the_app():
    task = task_with({"batches_flush_every": 7, "batches_flush_interval": 7}, flush_interval=8)
    assert (Batches.flush_every, task.flush_every, task.flush_interval) == (10, 7, 8)
    task.flush_interval = 9
    assert Options.of(task).flush_interval == 9


def test_settings_follow_a_namespace():
    app = Celery(broker="memory://", set_as_current=False)
    app.config_from_object({"CELERY_BATCHES_FAST_PATH": "no"}, namespace="CELERY")
    assert Settings.of(app).fast_path is False


def test_a_task_gets_only_the_options_of_its_mixins():
    class Leased(LeaseMixin, Task):
        pass

    conf = {"batches_lease": 5, "batches_reschedule_on_shutdown": True}
    options = Options.of(task_with(conf, base=Leased))
    assert (options.lease, options.reschedule_on_shutdown) == (5, False)


def test_a_key_function_may_be_a_plain_function_or_a_method():
    class Keyed(Batches):
        def flush_key(self, request):
            return self.name, request.id

    request = SimpleRequest("id")
    assert Options.of(task_with(base=Keyed)).flush_key(request) == ("job", "id")
    assert Options.of(task_with(flush_key=lambda r: r.id)).flush_key(request) == "id"


def test_a_mixin_that_comes_after_task_is_warned_about_once():
    with pytest.warns(RuntimeWarning, match="Backwards has Task before") as caught:

        class Backwards(Task, LeaseMixin):
            pass

        class Child(Backwards):
            pass

        class Forwards(LeaseMixin, Task):
            pass

    assert [warning.filename for warning in caught] == [__file__]


def test_a_decorator_that_looks_like_celerys_pydantic_wrapper_is_not_refused():
    source = "def wrap(task_fun):\n    def run(requests): return task_fun(requests)\n    return run"
    names = {}
    exec(compile(source, "/srv/celery/app/base.py", "exec"), names)
    app = Celery(set_as_current=False)
    task = app.task(base=Batches, name="t", lazy=False, shared=False)(names["wrap"](len))
    assert task.apply().get() == 1
