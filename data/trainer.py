"""Echoing for the Hugging Face Trainer, which builds its own DataLoader. This module needs `transformers`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from transformers import BatchEncoding, BatchFeature, Trainer, TrainerCallback
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, get_last_checkpoint

from .loader import EchoLoader


class EchoTrainer(Trainer):
    """A Trainer whose training data is echoed. `echo` holds EchoLoader's arguments, such as `{"factor": 2}`."""

    def __init__(self, *args: Any, echo: Mapping[str, Any], **kwargs: Any) -> None:
        if not hasattr(Trainer, "get_resumed_dataloader"):
            raise RuntimeError("This version of transformers would drop the echoing on resume. Upgrade it.")
        super().__init__(*args, **kwargs)
        self.echo = dict(echo)
        self.echo_loader: EchoLoader | None = None
        self._resumed_from: str | None = None
        self.add_callback(_SaveEchoes())

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> Any:
        found = get_last_checkpoint(self.args.output_dir) if resume_from_checkpoint is True else resume_from_checkpoint
        self._resumed_from = None if self.args.ignore_data_skip else found or None
        try:
            return super().train(resume_from_checkpoint, *args, **kwargs)
        finally:
            if self.echo_loader:
                self.echo_loader.close()

    def get_train_dataloader(self) -> EchoLoader:
        self.echo_loader = EchoLoader(super().get_train_dataloader(), **self.echo)
        if self._resumed_from:
            if not (path := _state_path(self._resumed_from, self.args)).exists():
                raise FileNotFoundError(
                    f"{path} is missing: that checkpoint was made without echoing, or by fewer ranks. "
                    "With ignore_data_skip=True, its epoch starts again."
                )
            with torch.serialization.safe_globals([BatchEncoding, BatchFeature]):
                self.echo_loader.load_state_dict(torch.load(path))
        return self.echo_loader

    def get_resumed_dataloader(self, dataloader: EchoLoader, num_batches: int) -> EchoLoader:
        return dataloader  # Its state has put it there already.


class _SaveEchoes(TrainerCallback):
    def on_save(self, args: Any, state: Any, control: Any, train_dataloader: Any = None, **_: Any) -> None:
        folder = Path(args.output_dir, f"{PREFIX_CHECKPOINT_DIR}-{state.global_step}")
        if folder.is_dir():  # A hyperparameter search saves elsewhere, and never resumes.
            torch.save(train_dataloader.state_dict(), _state_path(folder, args))


def _state_path(folder: str | Path, args: Any) -> Path:
    return Path(folder, f"echo_state_{args.process_index}.pt")
