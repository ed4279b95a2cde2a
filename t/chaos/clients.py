"""Those who use this package beside the workers: a service that awaits calls, and an operator."""

import asyncio
import itertools
import threading
import time

from kombu.exceptions import OperationalError

from celery_batches import Batches
from t.harness.options import never_run
from t.harness.settings import make_app

from .history import Call, Letter
from .settings import BATCH_TASKS
from .workload import FAILS, UNDECODABLE, number_of

CALLS_A_SECOND = {"sqs": 0.5}
TIMEOUT = 3600  # longer than any run, so that every call must be answered


class Clients:
    def __init__(self, cluster, backend_url, history):
        self.history = history
        # A publish that is tried again may arrive twice, which would be no fault of a worker's.
        conf = {**cluster.conf, "result_backend": backend_url, "task_publish_retry": False}
        self.app = make_app(conf, cluster.queues)
        self.tasks = {
            name: self.app.task(name=name, base=Batches, lazy=False, shared=False, **options)(
                never_run
            )
            for name, options in BATCH_TASKS.items()
        }
        self._calling = True
        self._closed = False
        self._thread = threading.Thread(target=lambda: asyncio.run(self._serve()), daemon=True)

    def start_calling(self):
        self._thread.start()

    def stop_calling(self):
        self._calling = False

    @property
    def has_answers(self):
        return all(call.outcome for call in self.history.calls)

    def replay(self, bad_ones):
        """Replay the letters of good requests, and perhaps once those that will only fail again."""

        def choose(letter):
            number = self._note(letter)
            flaw = self.history.flaws.get(number)
            again = bad_ones and flaw in (FAILS, UNDECODABLE) and number not in self.history.replays
            if not flaw or "ConnectionError" in letter.error or again:
                self.history.replays.setdefault(number, []).append(time.time())
                return True
            return False

        return sum(task.replay_dead_letters(where=choose) for task in self.tasks.values())

    def read_letters(self):
        letters = (letter for task in self.tasks.values() for letter in task.dead_letters())
        self.history.dead_letters = set(map(self._note, letters))

    def close(self):
        self._calling = False
        self._closed = True
        if self._thread.is_alive():
            self._thread.join()
        self.app.close()

    def _note(self, letter):
        number = number_of(letter.id)
        self.history.letters.add(Letter(number, letter.error, letter.failed_at.timestamp()))
        return number

    async def _serve(self):
        waiting = []
        for argument in itertools.takewhile(lambda _: self._calling, itertools.count()):
            call = Call(argument, time.time())
            self.history.calls.append(call)
            waiting.append(asyncio.create_task(self._call(call)))
            await asyncio.sleep(1 / CALLS_A_SECOND.get(self.history.broker, 5))
        while not self._closed:
            await asyncio.sleep(0.1)

    async def _call(self, call):
        try:
            call.value = await self.tasks["served"].call(call.argument, timeout=TIMEOUT)
            call.outcome = "returned"
        except Exception as exc:
            call.value = repr(exc)
            call.outcome = "unsent" if isinstance(exc, OperationalError) else "raised"
        call.ended = time.time()
