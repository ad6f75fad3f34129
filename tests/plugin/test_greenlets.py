import gevent
from gevent.event import Event

from llm_users.plugin.worker.greenlets import Greenlets


def test_a_greenlet_is_used_again_until_they_are_closed():
    greenlets = Greenlets()
    first = greenlets.call(gevent.getcurrent)
    assert greenlets.call(gevent.getcurrent) is first is not gevent.getcurrent()
    greenlets.close()
    first.join(20)
    assert first.dead


def test_work_goes_on_when_its_caller_is_killed():
    greenlets, began, go, done = Greenlets(), Event(), Event(), Event()
    caller = gevent.spawn(greenlets.call, lambda: (began.set(), go.wait(), done.set()))
    began.wait(20)
    caller.kill()
    go.set()
    assert done.wait(20)
    assert greenlets.call(len, "abc") == 3


def test_one_that_was_killed_while_idle_gets_no_work():
    greenlets = Greenlets()
    greenlets.call(gevent.getcurrent).kill()
    assert greenlets.call(len, "abc") == 3
