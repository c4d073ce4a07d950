"""Keeps the processes of one `torchrun` in step: they run one trial together, and the first records it."""

import datetime
import itertools
import json
import os
from typing import Any

_PATIENCE = datetime.timedelta(days=1)  # One rank may validate or checkpoint for long. If it dies, torchrun ends all.
_runs = itertools.count()


class Ranks:
    """A single process."""

    rank, size = 0, 1

    def gather(self, message: Any) -> list[Any]:
        """Every rank's message, once all have sent one."""
        return [message]

    def announce(self, message: Any) -> Any:
        """The first rank's message."""
        return self.gather(message)[0]


class TorchrunRanks(Ranks):
    """They talk through the launcher's own store, so the function may start and end process groups as it likes."""

    def __init__(self) -> None:
        from torch import distributed

        self.rank, self.size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        is_hosted = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        is_host = self.rank == 0 and not is_hosted
        store = distributed.TCPStore(address, port, is_master=is_host, timeout=_PATIENCE, multi_tenant=True)
        restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        self._store = distributed.PrefixStore(f"kiln/{restarts}/{next(_runs)}", store)
        self._round = 0

    def gather(self, message: Any) -> list[Any]:
        self._round += 1
        self._store.set(f"{self._round}/{self.rank}", json.dumps(message))
        messages = [json.loads(self._store.get(f"{self._round}/{rank}")) for rank in range(self.size)]
        self._store.delete_key(f"{self._round - 1}/{self.rank}")  # All have read it, or they would not have sent more.
        return messages


def find_ranks() -> Ranks:
    is_launched = "TORCHELASTIC_RUN_ID" in os.environ and int(os.environ.get("WORLD_SIZE", "1")) > 1
    return TorchrunRanks() if is_launched else Ranks()
