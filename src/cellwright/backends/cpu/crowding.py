"""Notices when threads that wait for each other lose more than they gain, as beside a busy process."""

from __future__ import annotations

import math

_PATIENCE = 4  # calls' worth of lost time
_MAX_SECONDS_ALONE = 0.5


class Crowding:
    """Weighs calls in which members share the work against calls in which one does it. Results are equal."""

    def __init__(self, members: int) -> None:
        self.members = members
        self.calls_alone = 0  # still to come
        self._alone = math.inf  # seconds: the last such call's, or until there is one, an upper bound
        self._measured = False
        self._lost = 0.0

    def note(self, seconds: float, shared: bool) -> None:
        if not shared:
            self.calls_alone -= 1
            self._alone, self._measured = seconds, True
            return
        if not self._measured:
            self._alone = min(self._alone, seconds * self.members)
        self._lost = max(self._lost + seconds - self._alone, 0)
        if self._lost > _PATIENCE * self._alone:
            self.calls_alone = math.ceil(min(_PATIENCE * self._lost, _MAX_SECONDS_ALONE) / self._alone)
            self._lost = 0
