"""moto's server, with a FIFO group held back only while some of it is hidden, as on SQS.

moto also holds it back for a message that is visible again, and so gives the last of them first.
"""

from moto.server import main
from moto.sqs.models import Queue

Queue.pending_message_groups = property(
    lambda queue: {m.group_id for m in queue._pending_messages if m.group_id and not m.visible}
)
main()
