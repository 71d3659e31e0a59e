"""Which worker runs which trial. Workers share nothing but an Optuna storage, not even a clock."""

import itertools
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import optuna
from optuna.exceptions import StorageInternalError, UpdateFinishedTrialError
from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock
from optuna.trial import FrozenTrial, TrialState
from sqlalchemy.exc import DBAPIError, SQLAlchemyError

from cellwright.errors import InputError, RunError
from cellwright.experiments.variants.space import Space

BEAT_SECONDS, SILENCE_SECONDS, POLL_SECONDS = 10.0, 60.0, 1.0

Result = dict[str, Any]


class Slot(NamedTuple):
    cell: str
    trial: int


def open_journal(file: Path) -> optuna.storages.BaseStorage:
    lock = JournalFileOpenLock(str(file))  # the default is a symbolic link, a privilege on Windows
    try:
        return optuna.storages.JournalStorage(JournalFileBackend(str(file), lock))
    except (ValueError, KeyError, TypeError):
        raise RunError(f"{file}: is damaged; restore a copy, or change --out") from None


def connect(url: str, retries: int = 2) -> optuna.storages.BaseStorage:
    """No message quotes the URL or a library's words, as either may hold a password."""
    try:
        return optuna.storages.get_storage(url)
    except Exception as error:
        if isinstance(error, DBAPIError) and retries:  # workers that start together race to create the tables
            time.sleep(POLL_SECONDS)
            return connect(url, retries - 1)
        driver = getattr(error.__cause__, "name", None) if isinstance(error, ImportError) else None
        cure = f"install its driver, {driver}" if driver else "check the URL, such as sqlite:///study.db"
        raise InputError(f"--storage: cannot be opened ({type(error).__name__}); {cure}") from None


@contextmanager
def _blaming_the_database() -> Iterator[None]:
    try:
        yield
    except (SQLAlchemyError, StorageInternalError) as error:
        raise RunError(
            f"--storage: failed ({type(error).__name__}); once it works, run the same command to resume"
        ) from None


class Ledger:
    """A worker claims a slot by adding an Optuna trial for it. Of two claims, the lower number holds.

    A running trial counts beats, and any worker that sees the count stand still may give the slot up.
    """

    def __init__(self, storage: optuna.storages.BaseStorage, name: str, space: Space) -> None:
        self._storage, self._name, self._space = storage, name, space
        self._heard: dict[int, tuple[int, float]] = {}  # by trial number: its beats, and since when

    def work(
        self, slots: Sequence[Slot], attempt: Callable[[Slot], Result], waiting: Callable[[], None]
    ) -> list[Result]:
        """Attempt free slots until all have a result. `waiting` is called if others hold all that remain."""
        with _blaming_the_database():
            optuna.create_study(storage=self._storage, study_name=self._name, load_if_exists=True)
            self._study = self._storage.get_study_id_from_name(self._name)
            waits = itertools.count()
            while True:
                holders = self._holders()
                if free := next((slot for slot in slots if slot not in holders), None):
                    self._claim_and_run(free, attempt)
                elif all("result" in holders[slot].user_attrs for slot in slots):
                    return [holders[slot].user_attrs["result"] for slot in slots]
                else:
                    if next(waits) == 0:
                        waiting()
                    time.sleep(POLL_SECONDS)

    def _holders(self) -> dict[Slot, FrozenTrial]:
        holders: dict[Slot, FrozenTrial] = {}
        for trial in self._storage.get_all_trials(self._study, deepcopy=False):
            notes = trial.user_attrs
            if "result" in notes or (trial.state == TrialState.RUNNING and not self._give_up_silent(trial)):
                holders.setdefault(Slot(notes["cell"], notes["trial"]), trial)
        return holders

    def _give_up_silent(self, trial: FrozenTrial) -> bool:
        beats, now = trial.user_attrs.get("beats", 0), time.monotonic()
        if trial.number not in self._heard or self._heard[trial.number][0] != beats:
            self._heard[trial.number] = beats, now
        if now - self._heard[trial.number][1] <= SILENCE_SECONDS:
            return False
        self._end(self._storage.get_trial_id_from_study_id_trial_number(self._study, trial.number))
        return True

    def _claim_and_run(self, slot: Slot, attempt: Callable[[Slot], Result]) -> None:
        claim = optuna.create_trial(
            state=TrialState.RUNNING,
            params=self._space.point(slot.trial),
            distributions=self._space.distributions,
            user_attrs=slot._asdict(),
        )
        own, result = self._storage.create_new_trial(self._study, claim), None
        try:
            holder = self._holders().get(slot)
            if holder and holder.number == self._storage.get_trial_number_from_id(own):
                with self._beating(own):
                    result = attempt(slot)
        finally:
            self._end(own, result)

    def _end(self, trial_id: int, result: Result | None = None) -> None:
        """Without a result, the slot is free again. A diverged trial is Optuna's FAIL, with a result."""
        with suppress(UpdateFinishedTrialError):  # another worker has given it up, or has finished it
            if result:
                self._storage.set_trial_user_attr(trial_id, "result", result)
            if result and not result["diverged"]:
                self._storage.set_trial_state_values(trial_id, TrialState.COMPLETE, [result["objective"]])
            else:
                self._storage.set_trial_state_values(trial_id, TrialState.FAIL)

    @contextmanager
    def _beating(self, trial_id: int) -> Iterator[None]:
        done = threading.Event()

        def beat() -> None:
            beats = itertools.count(1)
            while not done.wait(BEAT_SECONDS):
                with suppress(Exception):  # a fault that lasts is reported when the trial ends
                    self._storage.set_trial_user_attr(trial_id, "beats", next(beats))

        thread = threading.Thread(target=beat, daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()
