"""Reports a trial's progress from the Hugging Face Trainer. This module needs `transformers`."""

import warnings
from collections.abc import Mapping
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from .reporting import Monitor, is_shared_by_ranks, numbers_among
from .workers.running import current_trial


class ReportCallback(TrainerCallback):
    """Reports `monitor` after each evaluation of `train`, and leaves `train` if the trial should stop or pause.

    `monitor` is "eval_loss" by default, and may leave out "eval_". With several objectives it is a dictionary of
    metrics by objective, by default their own names. The other logged numbers become the trial's metrics.
    """

    def __init__(self, monitor: str | Mapping[str, str] | None = None) -> None:
        self._monitor = Monitor(monitor, "eval_loss", prefix="eval_")
        self._first_step = 0
        self._trained: dict[str, float] = {}
        self._evaluated: dict[str, float] | None = None  # Until it is reported.

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._first_step, self._trained, self._evaluated = state.global_step, {}, None
        if (trial := current_trial()) is None:
            return
        if args.world_size > 1 and not is_shared_by_ranks(trial):
            raise RuntimeError(
                f"The Trainer runs on {args.world_size} ranks, but they do not share this trial. Start the script "
                "with torchrun or accelerate launch, and leave ranks='together'."
            )
        if args.eval_strategy == "no":
            warnings.warn("ReportCallback reports evaluations. Set eval_strategy to 'epoch' or 'steps'.", stacklevel=2)

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, logs: Mapping[str, Any], **_: Any
    ) -> None:
        if "loss" in logs:
            self._trained = numbers_among(logs)

    def on_evaluate(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        metrics: Mapping[str, Any],
        **_: Any,
    ) -> None:
        if state.global_step > self._first_step:  # `eval_on_start` is no step.
            self._evaluated = (self._evaluated or {}) | numbers_among(metrics)  # Each dataset has its own call.

    def _report_if_due(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if (evaluated := self._evaluated) is None:
            return
        self._evaluated = None
        # The history is part of a checkpoint, so it also counts the evaluations of an earlier attempt.
        history = (each for each in state.log_history if any(name.startswith("eval_") for name in each))
        step = len({each["step"] for each in history} - {0, state.global_step})
        self._monitor.report(self._trained | evaluated, step, state.is_world_process_zero)

    # A report waits for the next of these hooks: a checkpoint follows its evaluation, and a paused trial needs it.
    on_save = on_step_begin = on_epoch_begin = on_train_end = _report_if_due
