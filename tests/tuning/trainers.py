"""Small runs of Lightning and of transformers. After `n` epochs the validation loss is `x + 1 / n`."""

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from torchkiln.tuning import Policy, current_trial
from torchkiln.tuning.lightning import ReportCallback

EPOCHS, BATCHES = 3, 2


class StopSecond(Policy):
    def stop(self, spec, trials):
        return [trial.number for trial in trials if trial.number == 1 and len(trial.curve) == 2]


class Counter(torch.nn.Module):
    """Its checkpoints know how many batches it has seen."""

    def __init__(self, x, seen):
        super().__init__()
        self.x, self.seen, self.weight = x, seen, torch.nn.Parameter(torch.zeros(()))
        self.register_buffer("batches", torch.zeros(()))

    def forward(self, labels):
        if self.training:
            self.batches += 1
            self.seen.append(self.x)
        return {"loss": self.weight * 0 + self.x + BATCHES / self.batches.clamp(min=0.1), "logits": labels}


class Module(lightning.LightningModule):
    def __init__(self, x, seen):
        super().__init__()
        self.counter = Counter(x, seen)

    def training_step(self, batch):
        self.log("train_loss", loss := self.counter(batch)["loss"])
        return loss

    def validation_step(self, batch):
        if self.trainer.is_global_zero:
            self.log_dict({"val_loss": self.counter(batch)["loss"], "step": 7.0}, rank_zero_only=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def fit_lightning(x, seen, monitor=None, saves=False, devices=1, validates=True, callback=None, **settings):
    callbacks, last = [callback or ReportCallback(monitor)], None
    if saves:
        callbacks.append(ModelCheckpoint(current_trial().directory))
        last = next(current_trial().directory.glob("*.ckpt"), None)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    settings |= {"accelerator": "cpu", "devices": devices, "enable_checkpointing": saves, **quiet}
    trainer = lightning.Trainer(max_epochs=EPOCHS, callbacks=callbacks, **settings)
    module, loader = Module(x, seen), torch.utils.data.DataLoader(torch.zeros(BATCHES * devices))
    trainer.fit(module, loader, loader if validates else None, ckpt_path=last)
    if devices == 1:
        trainer.validate(module, loader, verbose=False)  # No step of the curve.


def fit_transformers(x, seen, monitor=None, saves=False, devices=1, datasets=(), **settings):
    from transformers import PrinterCallback, Trainer, TrainingArguments

    from torchkiln.tuning.transformers import ReportCallback

    folder, data = current_trial().directory if saves else "out", [{"labels": 0.0}] * BATCHES * devices
    settings = {"eval_strategy": "epoch", "save_strategy": "epoch" if saves else "no", "eval_on_start": True} | settings
    settings |= {"use_cpu": True, "disable_tqdm": True, "per_device_train_batch_size": 1, "logging_steps": 1}
    arguments = TrainingArguments(str(folder), num_train_epochs=EPOCHS, **settings)
    evaluated = dict.fromkeys(datasets, data) or data
    callbacks = [ReportCallback(monitor)]
    trainer = Trainer(Counter(x, seen), arguments, train_dataset=data, eval_dataset=evaluated, callbacks=callbacks)
    trainer.remove_callback(PrinterCallback)
    trainer.train(resume_from_checkpoint=saves and any(folder.iterdir()))
    trainer.evaluate()
