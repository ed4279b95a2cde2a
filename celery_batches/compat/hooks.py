"""Every patch of Celery, kombu and their libraries, with its reason.

Only instances are patched, never classes or modules. A worker with none of our tasks gets the
first three alone. Signal handlers have no owner and so no line here: ``compat.consumer`` and
``run.stop_signals`` put ours in front of Celery's.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from .check import require


@dataclass(frozen=True)
class Hook:
    #: The kind of object, and its attribute.
    target: str
    reason: str

    @property
    def name(self) -> str:
        return self.target.rpartition(".")[2]

    def wrap(self, owner: object, wrapper: Callable[..., Any]) -> None:
        """Have ``wrapper(original, ...)`` called instead. A missing original is an error."""
        require(owner, self.name)
        self.replace(owner, functools.partial(wrapper, getattr(owner, self.name)))

    def replace(self, owner: object, value: object) -> None:
        setattr(owner, self.name, value)

    def remove(self, owner: object) -> None:
        vars(owner).pop(self.name, None)

    def is_set(self, owner: object) -> bool:
        return self.name in vars(owner)

    @contextlib.contextmanager
    def replaced(self, owner: object, value: object) -> Iterator[None]:
        """Replace it for a while, and then put back whatever the instance had."""
        before = {name: old for name, old in vars(owner).items() if name == self.name}
        self.replace(owner, value)
        try:
            yield
        finally:
            self.remove(owner)
            vars(owner).update(before)

    def put(self, owner: Any, key: object, value: object) -> None:
        """Set one entry of an attribute that is a table."""
        getattr(owner, self.name)[key] = value


# fmt: off
CONSUMER_START = Hook("consumer.start", "Hand back before Celery closes the pool")
ENSURE_CONNECTED = Hook("consumer.ensure_connected", "See each connection before it opens")
CREATE_TRANSPORT = Hook("connection.create_transport", "Redis: use our subclass of the channel")

ON_TASK_REQUEST = Hook("consumer.on_task_request", "Share pool slots with ordinary tasks")
RESTORE_PREFETCH = Hook("consumer._restore_prefetch_count_after_connection_restart",
                        "Celery calls it on the pool's thread, which then reads the connection")
ON_DECODE_ERROR = Hook("task_consumer.on_decode_error", "Reject what does not inflate, not ack it")
SET_PREFETCH = Hook("qos.callback", "Add the batch tasks' budgets to Celery's prefetch")
DRAIN_EVENTS = Hook("connection.drain_events",
                    "With no event loop: tick between reads, and read beside no heartbeat")
ESTABLISH = Hook("connection._establish_connection", "Limit its calls, and end endless retries")
CLOSE_EVENTS = Hook("events_step._close", "Do not read the connection beside a green heartbeat")
EVENT_CONNECTION = Hook("dispatcher.connection", "The same: Celery must not close it again")
STEPS = Hook("consumer.steps", "Join a worker that imports the package while it is running")
ETA_TIMER = Hook("timer_entry.fun", "A green pool's timer fires an entry that was cancelled")
COMMANDS = Hook("control_node.handlers", "Let inspect and revoke cover batches")
CLI_CHOICES = Hook("action.choices", "Before 5.4 the command line lists only Celery's commands")
LISTEN = Hook("control_node.listen", "Wait until the broker drops the old control queue")
SOFT_SHUTDOWN = Hook("worker.wait_for_soft_shutdown", "The hand-back has waited already")
HUB_RESET = Hook("hub.reset", "Up to 5.5 it forgets the pool's pipes at a shutdown")
HUB_TICK = Hook("hub.on_tick", "kombu 5.2 changes the set while it iterates over it")
TIMER_CLEAR = Hook("timer.clear", "Up to 5.6 a reconnect clears running jobs' time limits")

POOL_APPLY = Hook("pool.on_apply", "Count busy slots, and follow a mixin task's run")
POOL_FLUSH = Hook("pool.flush", "A reconnect makes prefork forget which processes are busy")
PROCESS_DOWN = Hook("pool._pool.on_job_process_down", "Know which jobs a reconnect drops")
POOL_TERMINATE = Hook("pool.terminate_job", "Tell a process that the signal is meant for it")
PROCESS_SENTINEL = Hook("process._sentinel_poll", "Watch a process that died during a reconnect")
RESULTS_READ = Hook("ready_counter.value", "Let an idle process exit with a result unread")

REQUEST_CANCEL = Hook("request.cancel", "Before 5.7 an error of the backend ends the worker")
REQUEST_ACK = Hook("request.acknowledge", "Celery acks a lost run before it stores the failure")
REQUEST_REJECT = Hook("request.reject", "The same")
MESSAGE_ACK = Hook("message.ack", "Settle a mixin task's message through the registry")
MESSAGE_REJECT = Hook("message.reject", "The same")
MESSAGE_REQUEUE = Hook("message.requeue", "The same")

STACK_LOCAL = Hook("stack._local", "Give each async body its own ``current_task`` and ``request``")
STACK_CLASS = Hook("stack.__class__", "The same, with ``USE_FAST_LOCALS``")
POOL_ACQUIRE = Hook("producer_pool.acquire",
                    "Green pools: an async body cannot use the hub's connections")
LOG_LOCK = Hook("log_handler.lock", "Green pools: nor can it wait for the hub's locks")

NEW_BACKEND = Hook("app._get_backend", "Watch the backend of each thread")
APP_BACKEND = Hook("app._backend_cache", "``fake_worker``: keep results in memory")
THREAD_BACKEND = Hook("app._local", "The same")
TASK_BACKEND = Hook("task._backend", "The same")
STORE_RESULT = Hook("backend.store_result", "See what a body stores, and what is refused")
COUNT_IN_CHORD = Hook("backend.on_chord_part_return", "See what is refused")
MARK_AS_RETRY = Hook("backend.mark_as_retry", "See that Celery has published a retry")
ACQUIRE_PRODUCER = Hook("app.producer_or_acquire", "Confirm calls, and what precedes an ack")
ON_TASK_CALL = Hook("backend.on_task_call", "``call``, ``send``: do not subscribe to each result")
PUBLISH = Hook("producer.publish", "``delay``, ``delay_many``: see what a message is made from")
SEND = Hook("producer._publish", "The same: collect messages, to send and confirm them ourselves")
SQS_CLIENT = Hook("channel.sqs", "``delay_many``: collect kombu's calls, to make ten as one")
AMQP_WAIT = Hook("amqp_connection.drain_events", "Limit every wait for RabbitMQ's answer")

CHANNEL_CLASS = Hook("transport.Channel",
                     "Redis: spare leases, and work at ``maxmemory``. Lease thread: its own locks")
REDIS_DELIVER = Hook("transport._deliver", "Redis: record a broadcast as the script would")
REDIS_ACK = Hook("qos.ack", "Redis: ack at ``maxmemory``")
REDIS_REJECT = Hook("qos.reject", "Redis: reject at ``maxmemory``")
REDIS_CAN_CONSUME = Hook("qos.can_consume", "Redis: open and close each queue by itself")
REDIS_BRPOP = Hook("poller._register_BRPOP", "Redis: fetch only by the script")
REDIS_NOTICES = Hook("poller._fd_to_chan", "Redis: hear that a queue has changed")
REDIS_GET_POOL = Hook("channel._get_pool", "Redis: stop waiting for a silent server at a shutdown")
REDIS_NEW_CONNECTION = Hook("redis_pool.make_connection", "The same")
REDIS_CONNECT = Hook("redis_connection.connect", "The same")
REDIS_OPEN_SOCKET = Hook("redis_connection._connect", "The same")
RESTORE_UNACKED = Hook("qos.restore_unacked_once", "Redis, SQS: running work stays ours")
AMQP_READ = Hook("amqp_connection.blocking_read", "AMQP: read many frames in one call")
AMQP_CLOSE = Hook("channel._callbacks", "AMQP: reconnect when RabbitMQ closes a channel")
AMQP_CANCEL = Hook("channel.basic_cancel", "AMQP: cancel a subscription on our second channel")
AMQP_CONSUME = Hook("task_consumer._basic_consume",
                    "AMQP: subscribe only once where a second time would do harm")
SQS_COUNT = Hook("channel.sqs", "SQS: ask for each message's receive count and time of sending")
SQS_GET = Hook("channel._get_bulk", "SQS: know which queue is being asked")
SQS_GET_ASYNC = Hook("channel._get_bulk_async", "The same")
SQS_ESTIMATE = Hook("channel._get_message_estimate", "SQS: ask a FIFO queue for ten at a time")
SQS_POLL = Hook("channel._get_async", "SQS: know that a long poll is open")
SQS_REPLY = Hook("channel._on_messages_ready", "SQS: release what comes after a shutdown began")
# fmt: on

ALL = [hook for hook in list(globals().values()) if isinstance(hook, Hook)]
