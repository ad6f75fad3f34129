"""Blocks a request's greenlet until its reply is over or out of time."""

from collections.abc import Callable
from functools import partial
from time import monotonic

import gevent
from gevent.hub import Waiter

from llm_users.clients import failures
from llm_users.clients.reply import Reply

_SECOND_LOOK = 0.002


def wait_for(reply: Reply, parse_backlog: Callable[[], None] = lambda: None) -> None:
    """Block until the reply is done, or `reply.wake` is cleared and called. A token resets no timer."""
    looked_again = False
    try:
        while not reply.done:
            if (left := reply.deadline() - monotonic()) > 0:
                looked_again, seconds = False, min(left, reply.stall_timeout, 3600)
            elif (failure := reply.overdue()).name == failures.ABANDONED or looked_again:
                return reply.fail(failure)
            else:
                # If this process was held up, what it waits for may be lying in the socket.
                looked_again, seconds = True, _SECOND_LOOK
            if _sleep(reply, seconds):
                return
            parse_backlog()
    except gevent.GreenletExit:
        parse_backlog()
        raise


def _sleep(reply: Reply, seconds: float) -> bool:
    """Sleep for that long, or until woken. True if `reply.wake` was cleared.

    An Event would do, at up to twice the cost.
    """
    hub = gevent.get_hub()
    waiter, timer = Waiter(hub), hub.loop.timer(seconds)
    timer.start(waiter.switch, None, update=True)
    reply.wake = partial(hub.loop.run_callback, waiter.switch, None)
    try:
        waiter.get()
        return reply.wake is None
    finally:
        reply.wake = None
        timer.close()
