"""Tokens as they arrive, for the live figures. It is read with each report, at no cost per token."""

from collections.abc import Sequence

from llm_users.clients import Client
from llm_users.datatypes.record import Record


class TokenMeter:
    def __init__(self, clients: Sequence[Client], epoch: float) -> None:
        self._clients, self._epoch = clients, epoch
        self._events = self._ended_events = self._ended_tokens = 0

    def read(self, ended: Sequence[Record]) -> tuple[float, float, float | None]:
        """The tokens since the last reading, when the latest came, and when the oldest open request began.

        A stream's event counts as the mean number of tokens per event in the replies so far.
        """
        unstreamed = 0
        for record in ended:
            if record.ttft_ms is None:
                unstreamed += record.output_tokens or 0
            elif record.status == "ok" and record.output_tokens:
                self._ended_events += len(record.gaps) // 2 + 1
                self._ended_tokens += record.output_tokens
        activities = [client.activity() for client in self._clients]
        before, self._events = self._events, max(sum(each.events for each in activities), self._events)
        per_event = self._ended_tokens / self._ended_events if self._ended_events else 1
        return (
            unstreamed + (self._events - before) * per_event,
            max(each.latest for each in activities) + self._epoch,
            min((each.oldest + self._epoch for each in activities if each.oldest is not None), default=None),
        )
