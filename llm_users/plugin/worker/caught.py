"""What a request gives with `catch_response=True`."""

from collections.abc import Callable
from time import monotonic
from typing import Any, Self

from locust.exception import (
    InterruptTaskSet,
    LocustError,
    RescheduleTask,
    RescheduleTaskImmediately,
    ResponseError,
    StopTest,
    StopUser,
)

from llm_users.datatypes.record import CROSSTALK, TESTER_ERRORS, Record
from llm_users.workload import checks

CONTROL_FLOW = (StopUser, StopTest, RescheduleTask, RescheduleTaskImmediately, InterruptTaskSet)
"""The exceptions with which a task tells Locust what to do next. They are no failures."""
_NEVER_EXCUSED = {CROSSTALK, *TESTER_ERRORS}


class CaughtReply:
    """Has the attributes of the Record, which is counted when the `with` block ends."""

    def __init__(self) -> None:
        self._record: Record | None = None
        self._count: Callable[[], object] | None = None
        self._scrub: Callable[[str], str] = str
        self._verdict: str | bool | None = None
        self._entered = False
        self._since = 0.0

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__.get("_record"), name)

    def __enter__(self) -> Self:
        self._entered = True
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> bool:
        # Locust leaves a request uncounted if its block raises. We count it as a failure.
        if (
            isinstance(error, Exception)
            and not isinstance(error, CONTROL_FLOW)
            and self._verdict in (None, True)
        ):
            self.failure(error)
        self._release()
        return isinstance(error, ResponseError)

    def failure(self, why: str | Exception) -> None:
        """Count the request as `check_failed`, unless it has failed already."""
        self._judge(f"{type(why).__name__}: {why}" if isinstance(why, Exception) else str(why))

    def success(self) -> None:
        """Count the request as a success, even if the server refused it."""
        self._judge(True)

    def _judge(self, verdict: str | bool) -> None:
        if not self._entered:
            raise LocustError(
                "Judge a reply inside its block: with client.generate(..., catch_response=True)"
            )
        self._verdict = verdict

    def _hold(
        self, record: Record, count: Callable[[], object] | None, scrub: Callable[[str], str] = str
    ) -> None:
        self._record, self._count, self._scrub, self._since = record, count, scrub, monotonic()

    def _never_entered(self) -> bool:
        """Whether its `with` block has not begun after a second, as when its user was stopped."""
        return not self._entered and monotonic() - self._since > 1

    def _release(self) -> None:
        record, count, self._count = self._record, self._count, None
        if record is None or count is None:
            return
        if isinstance(self._verdict, str) and record.status == "ok":
            checks.fail(record, checks.CHECK_FAILED, self._scrub(self._verdict))
        elif self._verdict is True and record.status == "failed" and record.error not in _NEVER_EXCUSED:
            record.status, record.error = "ok", None
        count()
