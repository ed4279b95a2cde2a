"""moto's server, with a FIFO group held back only while some of it is hidden, as on SQS.

moto also holds it back for a message that is visible again, and so gives the last of them first.
"""

from moto.server import main
from moto.sqs.models import Queue

visible = Queue.messages.fget


def receivable(queue):
    held = {m.group_id for m in queue._messages if queue.fifo_queue and not m.visible}
    return [message for message in visible(queue) if message.group_id not in held]


Queue.messages = property(receivable)
Queue.pending_message_groups = property(lambda queue: set())
Queue.approximate_number_of_messages = property(lambda queue: len(visible(queue)))
main()
