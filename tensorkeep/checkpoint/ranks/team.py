"""The ranks that carry out one operation together. A lone process is a team of one."""

from collections.abc import Callable, Sequence
from typing import Any, Self, TypeVar

_Result = TypeVar("_Result")


class Team:
    """Every rank makes the same calls in the same order, inside `with`. Rank 0 leads.

    What passes between ranks is plain data that MessagePack can hold, so tuples arrive as lists.
    Once any rank has failed, the calls raise on all of them.
    """

    rank = 0
    size = 1

    def deal(self, value: Any, judge: Callable[[list[Any]], Sequence[Any]]) -> Any:
        """Given each rank's `value`, the leader's `judge` returns an answer for each rank."""
        return judge([value])[0]

    def decide(self, value: Any, judge: Callable[[list[Any]], Any]) -> Any:
        """Like `deal`, with one answer for all."""
        return self.deal(value, lambda values: [judge(values)] * self.size)

    def lead(self, function: Callable[[], Any]) -> Any:
        """What `function` returns on the leader, which runs it once all ranks are here."""
        return self.decide(None, lambda _: function())

    def meet(self) -> None:
        """Wait until all ranks are here."""
        self.lead(lambda: None)

    def guard(self, work: Callable[[], _Result]) -> _Result:
        """Do this rank's own `work`, cancelling its transfers if another rank fails."""
        return work()

    def disband(self, error: BaseException | None = None) -> None:
        """Leave, telling the others of any `error`. The leader stays until they have all left."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.disband(error)


ALONE = Team()
