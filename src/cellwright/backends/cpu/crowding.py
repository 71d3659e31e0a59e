"""Notices when threads that wait for each other lose more than they gain.

That happens beside a busy process, and with short steps whenever the threads' cores share no cache.
"""

from __future__ import annotations

import math

_PATIENCE = 4  # calls' worth of lost time
_MAX_SECONDS_ALONE = 0.5
# Calls shorter than this are now and then tried alone: twice, as the first fills the cache.
_SHORT_SECONDS, _TRIAL_CALLS = 0.05, 2
_FIRST_TRIAL, _NEXT_TRIAL = 5, 100  # after so many calls for each member


class Crowding:
    """Weighs calls in which members share the work against calls in which one does it. Results are equal."""

    def __init__(self, members: int) -> None:
        self.members = members
        self.calls_alone = 0  # still to come
        self._alone = math.inf  # seconds: the last such call's, or until there is one, an upper bound
        self._measured = False
        self._lost = 0.0
        self._penalty = _PATIENCE  # the time to stay alone for each second lost; it grows while sharing fails
        self._until_trial = _FIRST_TRIAL * members

    def note(self, seconds: float, shared: bool) -> None:
        if not shared:
            self.calls_alone -= 1
            self._alone, self._measured, self._until_trial = seconds, True, _NEXT_TRIAL * self.members
            return
        if not self._measured:
            self._alone = min(self._alone, seconds * self.members)
        self._lost = max(self._lost + seconds - self._alone, 0)
        self._until_trial -= seconds < _SHORT_SECONDS
        if self._lost > _PATIENCE * self._alone:
            self.calls_alone = math.ceil(min(self._penalty * self._lost, _MAX_SECONDS_ALONE) / self._alone)
            self._lost, self._penalty = 0, min(4 * self._penalty, 1024)
        elif self._until_trial <= 0:
            self.calls_alone = _TRIAL_CALLS
        elif not self._lost:
            self._penalty = _PATIENCE
