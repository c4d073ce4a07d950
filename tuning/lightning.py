"""Reports a trial's progress from Lightning's Trainer. This module needs `lightning` or `pytorch_lightning`."""

import importlib.util
from collections.abc import Mapping
from multiprocessing.context import get_spawning_popen
from typing import Any

from .report_relay import Relay
from .reporting import Monitor, is_shared_by_ranks, numbers_among
from .workers.running import current_trial

if importlib.util.find_spec("lightning") or not importlib.util.find_spec("pytorch_lightning"):
    from lightning.pytorch import Callback, LightningModule, Trainer
else:
    from pytorch_lightning import Callback, LightningModule, Trainer


class _TrialEnded(Exception):
    """Ends the processes that Lightning has started. In the trial's own, `on_exception` raises the reason."""


class ReportCallback(Callback):
    """Reports `monitor` after each validation of `fit`, and leaves `fit` if the trial should stop or pause.

    `monitor` is "val_loss" by default. With several objectives it is a dictionary of metrics by objective, by default
    their own names. The other logged numbers become the trial's metrics. Without validation, each epoch is reported.
    """

    def __init__(self, monitor: str | Mapping[str, str] | None = None) -> None:
        self._monitor = Monitor(monitor, "val_loss")
        self._validations, self._is_due = 0, False
        self._position: list[int] = []  # The epoch and the optimizer's step at the last validation.
        self._relay: Relay | None = None
        self._open_relay()  # No hook runs before Lightning forks.

    def __getstate__(self) -> dict[str, Any]:
        if get_spawning_popen() is None:
            return vars(self) | {"_relay": None}
        self._open_relay()
        return dict(vars(self))

    def state_dict(self) -> dict[str, Any]:
        return {"validations": self._validations, "position": self._position}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._validations, self._position = state_dict["validations"], list(state_dict["position"])

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        self._validations, self._position, self._is_due = 0, [], False  # A checkpoint is loaded after this.
        if self._relay and not (self._relay.is_elsewhere and self._relay.is_open):
            self._relay.close()
            self._relay = None
        if self._relay or (trial := current_trial()) is None:
            return
        if trainer.strategy.launcher and trainer.strategy.launcher.is_interactive_compatible:
            raise RuntimeError("For a strategy that forks, create the ReportCallback inside the tuned function.")
        if trainer.world_size > 1 and not is_shared_by_ranks(trial):
            raise RuntimeError(
                f"Lightning trains on {trainer.world_size} ranks, but they do not share this trial. Start the script "
                "with torchrun or srun and leave ranks='together', or use the strategy 'ddp_spawn'."
            )

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._note_step(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.enable_validation or not trainer.num_val_batches:
            self._note_step(trainer)

    # A report waits for the next of these hooks: checkpoints are saved last, and a paused trial goes on from one.
    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._report_if_due(trainer)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._report_if_due(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._report_if_due(trainer)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if self._relay and not self._relay.is_elsewhere and (ending := self._relay.ending):
            self._relay.ending = None
            raise ending from None

    def _open_relay(self) -> None:
        if not (self._relay and self._relay.is_open):
            self._relay = Relay(trial, self._monitor) if (trial := current_trial()) else None

    def _note_step(self, trainer: Trainer) -> None:
        # After loading a checkpoint, Lightning may repeat the validation that came before it.
        if (position := [trainer.current_epoch, trainer.global_step]) != self._position:
            self._validations, self._position, self._is_due = self._validations + 1, position, True

    def _report_if_due(self, trainer: Trainer) -> None:
        if not self._is_due:
            return
        self._is_due = False
        logged, step = numbers_among(trainer.callback_metrics), self._validations - 1
        if self._relay is None:
            self._monitor.report(logged, step, trainer.is_global_zero)
        elif not trainer.strategy.broadcast(trainer.is_global_zero and self._relay.report(logged, step)):
            raise _TrialEnded
