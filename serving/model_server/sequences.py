"""`sequenceBatching` in a model server: each sequence keeps to one instance, and to its order."""

from collections import Counter
from dataclasses import dataclass

from ..config.model import ModelSettings
from ..transport.wire import SEQUENCE_END, SEQUENCE_ID, SEQUENCE_LOST, Reply, error_reply, sequence_starts
from .instance import Instance, State
from .job import Job
from .queue import JobQueue


@dataclass
class _Sequence:
    opened_at: float
    used_at: float
    home: Instance | None = None  # From its first request's start on.


class SequenceQueue(JobQueue):
    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        self._settings, self._open = settings, dict[str, _Sequence]()

    def objection(self, job: Job) -> Reply | None:
        """Opens its sequence if that is new."""
        settings, name = self._settings, _name(job)
        if job.request.kind == "describe":
            return None
        if _is_lost(self._open.get(name)) and sequence_starts(job.request):
            del self._open[name]
        if name not in self._open and sum(not _is_lost(each) for each in self._open.values()) >= settings.sequences:
            return error_reply(503, f"{settings.sequences} sequences are open, and maxNumSequence allows no more.")
        if sum(_name(each) == name for each in self.jobs) >= (limit := settings.max_sequence_job_queue_size or 1 << 60):
            return error_reply(503, f"{limit} of its requests wait, and maxSequenceJobQueueSize allows no more.")
        sequence = self._open.setdefault(name, _Sequence(job.queued_at, job.queued_at))
        sequence.used_at = job.queued_at
        return SEQUENCE_LOST if _is_lost(sequence) else None

    def take_batch(self, instance: Instance, max_size: int, now: float) -> list[Job]:
        """At most one request of each sequence. Only under continuous batching may it join an earlier one."""
        running = () if self._settings.continuous_batching else instance.jobs
        batch, taken = list[Job](), set(map(_name, running))
        for job in list(self.jobs):
            name = _name(job)
            sequence = self._open.setdefault(name, _Sequence(now, now))  # An earlier request may have ended it.
            is_ours = name not in taken and (sequence.home or instance) is instance and instance.admits(job)
            if is_ours and (not batch or job.request.kind == batch[0].request.kind == "predict"):
                sequence.home = instance
                self.jobs.remove(job)
                batch.append(job)
            taken.add(name)
            if len(batch) == max_size:
                break
        return self._start(batch, now)

    def in_turn(self, instances: list[Instance]) -> list[Instance]:
        """The one with the fewest sequences is first, so that it gets the new ones."""
        counts = Counter(each.home for each in self._open.values())
        return sorted(instances, key=counts.__getitem__)

    def note_answer(self, job: Job, reply: Reply, now: float) -> None:
        if sequence := self._open.get(_name(job)):
            sequence.used_at = now
            is_in_vain = job.request.kind == "describe" or reply.is_error or job.is_done  # No client learns its id.
            if SEQUENCE_END in reply.headers or (is_in_vain and sequence_starts(job.request)):
                del self._open[_name(job)]

    def tidy(self, now: float) -> None:
        """Ends the sequences that are over, and the requests whose worker is gone."""
        for job in [each for each in self.jobs if _is_lost(self._open.get(_name(each)))]:
            job.call_off(SEQUENCE_LOST)
        homes = {each.home for each in self._open.values() if each.home}
        busy = {*map(_name, self.jobs), *(_name(job) for home in homes for job in home.jobs)}
        max_idle, max_age = self._settings.sequence_max_idle_m_sec / 1000, self._settings.sequence_timeout_m_sec / 1000
        for name, each in list(self._open.items()):
            if name not in busy and (
                not each.home or now - each.used_at > max_idle or 0 < max_age < now - each.opened_at
            ):
                del self._open[name]


def _name(job: Job) -> str:
    return job.request.headers[SEQUENCE_ID]


def _is_lost(sequence: _Sequence | None) -> bool:
    return bool(sequence and sequence.home and sequence.home.state is not State.READY)
