"""Echoing under DDP, Lightning, Accelerate and the Hugging Face Trainer."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from tests.data.sources import Numbered, background, numbered, uses
from torchkiln.data import EchoLoader

pytestmark = [pytest.mark.slow, pytest.mark.long, pytest.mark.filterwarnings("ignore")]


@pytest.fixture(autouse=True)
def _accelerate_forgets():
    yield
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)
        state.GradientState._reset_state()


def run_two_ranks(folder):
    """What each rank of two_ranks.py found."""
    launcher = "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    command = [sys.executable, *launcher.split(), "--local-addr", "127.0.0.1", "-m", "tests.data.two_ranks", folder]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run(command, check=True, timeout=500, cwd=Path(__file__).parents[2], env=environment)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


def test_two_ranks_agree_on_a_factor_resume_with_their_own_examples_and_refuse_an_unsharded_loader(tmp_path):
    found = run_two_ranks(tmp_path)  # Once, since starting them takes most of the time.
    for check in check_pace, check_resumes, check_old_state, check_refusals:
        check(*found)


def check_pace(fast, slow):
    for name in "fixed", "auto", "accelerate":
        assert fast[name]["weights"] == slow[name]["weights"] and fast[name]["factors"] == slow[name]["factors"]
    assert uses(fast["fixed"]["steps"] + slow["fixed"]["steps"]) == dict.fromkeys(range(160), 2)
    assert len(fast["auto"]["steps"]) == 4 * 20 and max(fast["auto"]["factors"]) > 2
    assert len(fast["accelerate"]["steps"]) == 4 * 20 and max(fast["accelerate"]["factors"]) > 2
    assert uses(fast["accelerate"]["steps"][:16]).keys().isdisjoint(uses(slow["accelerate"]["steps"][:16]))


def check_resumes(*ranks):
    """Given the first rank's state, each goes on as it did in the unbroken run."""
    for found in ranks:
        assert len(found["resumes"]) > 30
        for name, (resumed, unbroken) in found["resumes"].items():
            assert resumed == unbroken != [], name


def check_old_state(first, second):
    assert len(first["old state"]) == len(second["old state"]) == 3
    assert uses(first["old state"]).keys() <= set(range(0, 80, 2))
    assert uses(second["old state"]).keys() <= set(range(1, 80, 2))


def check_refusals(*ranks):
    for found in ranks:
        assert found["refused"] == ["shuffled", "in order", "stateful", "weighted", "subset", "lightning"]


def fit_with_lightning(folder, settings, every, resume=None):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(3, 1)

        def training_step(self, batch):
            steps.append(batch[1].tolist())
            return self.layer(batch[0]).mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    steps = []
    saver = lightning.pytorch.callbacks.ModelCheckpoint(folder, "{step}", save_top_k=-1, **every)
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=3, logger=False, enable_progress_bar=False, callbacks=[saver]
    )
    source = numbered(shuffle=True, generator=torch.Generator().manual_seed(0))
    trainer.fit(Module(), EchoLoader(source, **settings), ckpt_path=resume and folder / f"step={resume}.ckpt")
    return steps


@pytest.mark.parametrize("keep_length", [False, True])
def test_lightning_trains_on_every_echo_and_resumes_mid_epoch(tmp_path, keep_length):
    settings, every = {"factor": 2, "keep_length": keep_length}, {"every_n_train_steps": 13}
    steps = fit_with_lightning(tmp_path, settings, every)
    assert len(steps) == 30 if keep_length else uses(steps) == dict.fromkeys(range(40), 6)
    assert fit_with_lightning(tmp_path, settings, every, 13) == steps[13:]


def test_lightning_resumes_from_the_end_of_an_epoch_with_whole_epochs(tmp_path):
    fit_with_lightning(tmp_path, {}, {"every_n_epochs": 1})
    assert uses(fit_with_lightning(tmp_path, {}, {"every_n_epochs": 1}, 20)) == dict.fromkeys(range(40), 4)


def test_accelerate_accumulates_over_echoes_and_steps_at_the_last():
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=4)
    model, source = accelerator.prepare(nn.Linear(3, 1), numbered())
    loader = EchoLoader(source, 3)
    for _ in range(2):
        synced = []
        for step, _ in enumerate(loader, 1):
            with accelerator.accumulate(model):
                synced += [step] * accelerator.sync_gradients
        assert synced == [4, 8, 12, 16, 20, 24, 28, 30]
    assert not accelerator.gradient_state.in_dataloader


def test_accelerate_cannot_strip_the_echoing():
    from accelerate import Accelerator

    accelerator, loader = Accelerator(cpu=True), EchoLoader(numbered())
    assert len(list(accelerator.prepare(loader))) == 20
    with pytest.raises(AttributeError, match="load_state_dict"):
        accelerator.skip_first_batches(loader, 3)


def test_accelerate_saves_and_loads_the_state(tmp_path):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    loader = EchoLoader(accelerator.prepare(numbered(shuffle=True)), 2)
    accelerator.register_for_checkpointing(loader)
    steps = []
    for _, y in loader:
        steps.append(y.tolist())
        if len(steps) == 3:
            accelerator.save_state(tmp_path)
    accelerator.load_state(tmp_path)
    assert [y.tolist() for _, y in loader] == steps[3:]


def train_with_trainer(folder, resume=None):
    from transformers import BatchEncoding, TrainingArguments

    from torchkiln.data.trainer import EchoTrainer

    class Model(nn.Linear):
        def forward(self, x, labels):
            steps.append(labels.tolist())
            return {"loss": super().forward(x).mean()}

    def collate(examples):
        return BatchEncoding(dict(zip(["x", "labels"], torch.utils.data.default_collate(examples))))

    steps = []
    arguments = TrainingArguments(
        folder,
        use_cpu=True,
        num_train_epochs=2,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        save_steps=5,
        report_to=[],
        disable_tqdm=True,
    )
    trainer = EchoTrainer(Model(3, 1), arguments, collate, Numbered(40), echo={"factor": 2})
    trainer.train(resume and str(folder / f"checkpoint-{resume}"))
    return steps


def test_the_trainer_echoes_and_resumes_exactly(tmp_path):
    before = background()
    steps = train_with_trainer(tmp_path)
    assert uses(steps) == dict.fromkeys(range(40), 4) and steps[:20] != steps[20:]
    for resume in 5, 10, 15:
        assert train_with_trainer(tmp_path, resume) == steps[2 * resume :]
    assert background() <= before
    (tmp_path / "checkpoint-5" / "echo_state_0.pt").unlink()
    with pytest.raises(FileNotFoundError, match="made without echoing"):
        train_with_trainer(tmp_path, 5)
