"""Collect the task events that a cluster's workers send."""

import threading

from .process import wait_for


class Events:
    def __init__(self, cluster):
        cluster.configure(worker_send_task_events=True)
        self.seen = []
        self._connection = cluster.app.connection_for_read()
        self._receiver = cluster.app.events.Receiver(self._connection, {"*": self.seen.append})
        self._thread = threading.Thread(target=self._receiver.capture, kwargs={"wakeup": False})
        self._thread.start()
        with cluster.app.events.default_dispatcher() as dispatcher:
            wait_for(lambda: self.seen or (dispatcher.send("test-hello") and False), "events")

    def of(self, id):
        return [
            event["type"].removeprefix("task-") for event in self.seen if event.get("uuid") == id
        ]

    def close(self):
        self._receiver.should_stop = True
        self._thread.join()
        self._connection.release()
