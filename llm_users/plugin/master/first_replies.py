"""Detects from the first replies that a server is loading, or refuses every request. No I/O."""

from llm_users.clients import failures, is_refusal
from llm_users.datatypes.record import Flow, Record
from llm_users.errors import Fix, InputError
from llm_users.plugin.messages import Batch

_REFUSALS_TO_FAIL = 10
_UNAVAILABLE = "http_503"
_KEY_REFUSED = ("http_401", "http_403", "grpc_unauthenticated", "grpc_permission_denied")
_NO_SUCH_ROUTE = ("http_404", "http_405")
_LOADING_AFTER = 0.6
"""Seconds of nothing but 503 that show a server to be loading."""
_SERVED_AFTER = 0.5
"""A request that has been open for this long is being served, so a 503 beside it means overload."""
_ROUNDING = 1e-5


class Refused(InputError):
    """The server refused all of the first requests."""


class NoSuchRoute(Refused):
    """The first requests got 404 or 405, as those of a wrong API do."""

    target: str | None = None
    """Its name under `targets`; None for the main target."""


class FirstReplies:
    """Tells a server that is loading from one that is overloaded, and finds one that refuses everything."""

    def __init__(self, known_ready: bool) -> None:
        self._ready, self._was_loading = known_ready, False
        self._first_503: float | None = None
        self.message = ""
        """The message of the latest 503."""
        self._held: list[Batch] = []
        self._refusals: dict[str | None, list[Record]] = {}
        self._accepted: set[str | None] = set()

    @property
    def loading(self) -> bool:
        return self._was_loading and not self._ready

    @property
    def undecided(self) -> bool:
        """There have been only 503s, which may yet turn out to be warm-up or failures."""
        return self._first_503 is not None and not (self._ready or self._was_loading)

    def add(self, batch: Batch, tokens: float, now: float) -> None:
        self._held.append(batch)
        self._ready |= tokens > 0
        for target, record in zip(batch.targets, batch.records, strict=True):
            if record.error == _UNAVAILABLE:
                self._first_503, self.message = self._first_503 or now, record.message or ""
            elif record.status != "dropped" and target not in self._accepted:
                self._ready = True
                self._note_answer(target, record)

    def _note_answer(self, target: str | None, record: Record) -> None:
        refusals = self._refusals.setdefault(target, [])
        if len(refusals) < _REFUSALS_TO_FAIL and (
            is_refusal(record.error) or record.error == failures.TESTER_BUG
        ):
            refusals.append(record)
        elif len(refusals) < _REFUSALS_TO_FAIL:
            self._accepted.add(target)
            del self._refusals[target]

    def decide(self, now: float, oldest_open: float | None) -> None:
        if self._first_503 is not None and self.undecided and now - self._first_503 >= _LOADING_AFTER:
            self._ready = oldest_open is not None and now - oldest_open > _SERVED_AFTER
            self._was_loading = not self._ready

    def release(self, measured_from: float, at_end: bool) -> tuple[list[Batch], int]:
        """The batches that can be stored now, and how many of their requests were relabelled as warm-up.

        A worker marks its requests as measured until it learns that the warm-up was extended.
        """
        if self.undecided and not at_end:
            return [], 0
        batches, self._held, uncounted = self._held, [], 0
        for batch in batches if self._was_loading else ():
            ended: list[Record | Flow] = [*batch.records, *batch.flows]
            for each in ended:
                if not each.warmup and each.start < measured_from - _ROUNDING:
                    each.warmup, each.stage = True, None
                    uncounted += isinstance(each, Record) and not each.superseded
        return batches, uncounted

    def problem(self, is_final: bool) -> InputError | None:
        """The error, if a target has refused all its requests. With `is_final`, even a few are enough."""
        for target, (first, *others) in self._refusals.items():
            if is_final or len(others) + 1 == _REFUSALS_TO_FAIL:
                return _explain(first, target)
        return None


def _explain(refusal: Record, target: str | None) -> InputError:
    if refusal.error == failures.TESTER_BUG:
        return InputError(
            f"the first requests failed in the tester, or in an API of your own: {refusal.message}."
        )
    who = f"targets.{target}" if target else "the server"
    cause = f"{who} refused the first requests ({refusal.error}): {refusal.message}."
    if refusal.error in _KEY_REFUSED:
        error = Refused(cause, Fix.CHECK_KEY, key="target.api_key_env")
    elif refusal.error in _NO_SUCH_ROUTE:
        error = NoSuchRoute(cause, Fix.CHECK_ROUTE, key="target.api")
        error.target = target
    else:
        error = Refused(cause, Fix.CHECK_ROUTE, key="target.api")
    return error.about_target(target) if target else error
