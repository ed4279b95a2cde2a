"""moto's server, mended where it gives out messages as SQS would not.

It holds a FIFO group back for a message that is visible again, and so gives the last of them first.
And it gives one message to two polls that wake at the same time.
"""

import threading
import time

from moto.server import main
from moto.sqs.models import Queue, SQSBackend

visible, receive, lock = Queue.messages.fget, SQSBackend.receive_message, threading.Lock()


def receivable(queue):
    held = {m.group_id for m in queue._messages if queue.fifo_queue and not m.visible}
    return [message for message in visible(queue) if message.group_id not in held]


def receive_in_turn(backend, name, count, wait, *more):
    deadline = time.monotonic() + wait
    while True:
        with lock:
            messages = receive(backend, name, count, 0, *more)
        if messages or time.monotonic() >= deadline:
            return messages
        time.sleep(0.02)


SQSBackend.receive_message = receive_in_turn
Queue.messages = property(receivable)
Queue.pending_message_groups = property(lambda queue: set())
Queue.approximate_number_of_messages = property(lambda queue: len(visible(queue)))
main()
