"""Three jobs as their libraries' docs write them, with one line added, against eager and Inductor once all are warm."""

import argparse
import itertools
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from typing import Any

import diffusers
import peft
import sentence_transformers
import torch
import transformers
from torch import Tensor, nn

from torchkiln.torch_ext import compile_module

from ..accuracy import relative_error
from ..machine import describe_machine
from ..tables import Rows, print_markdown
from ..timing import paired_speedup
from ..workloads import MINILM
from .zoo import ddpm_unet

_TOLERANCE = 1e-3  # After many steps.
Job = Callable[[], Tensor]


def _add_line(backend: str, model: nn.Module, entry: nn.Module) -> None:
    """Inductor gets the module that the library really calls."""
    if backend == "kiln":
        compile_module(model)
    elif backend == "inductor":
        entry.compile()


def lora(backend: str) -> Job:
    """Three steps of SmolLM2-135M, on two sequences of 128 tokens. It gives their losses."""
    model = transformers.AutoModelForCausalLM.from_pretrained(
        "HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.float32
    )
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", r=8))
    _add_line(backend, model, model)
    examples = [{"input_ids": ids, "labels": ids} for ids in torch.randint(1000, 20_000, (6, 128))]
    folder = tempfile.TemporaryDirectory()
    settings = transformers.TrainingArguments(
        folder.name,
        per_device_train_batch_size=2,
        num_train_epochs=1,
        gradient_checkpointing=True,
        save_strategy="no",
        disable_tqdm=True,
        use_cpu=True,
    )
    trainer = transformers.Trainer(model, settings, train_dataset=examples)
    trainer.remove_callback(transformers.PrinterCallback)
    return lambda folder=folder: torch.tensor(trainer.train().training_loss)  # type: ignore[misc]


def embed(backend: str) -> Job:
    """256 texts of 3 to 120 words, most of them short."""
    model = sentence_transformers.SentenceTransformer(MINILM, device="cpu")
    _add_line(backend, model, model[0])
    words, draws = [word for word in sorted(model.tokenizer.get_vocab()) if word.isalpha()], random.Random(0)
    texts = [" ".join(draws.choices(words, k=round(3 * 40 ** draws.random()))) for _ in range(256)]
    return lambda: model.encode(texts, convert_to_tensor=True, show_progress_bar=False)


def diffuse(backend: str) -> Job:
    """Ten DDIM steps on two images of 32 by 32, with random weights."""
    pipeline = diffusers.DDIMPipeline(ddpm_unet().eval(), diffusers.DDIMScheduler())
    pipeline.set_progress_bar_config(disable=True)
    _add_line(backend, pipeline, pipeline.unet)
    settings = {"batch_size": 2, "num_inference_steps": 10, "output_type": "np"}
    return lambda: torch.from_numpy(pipeline(generator=torch.manual_seed(0), **settings).images)


JOBS: dict[str, Callable[[str], Job]] = {"lora": lora, "encode": embed, "diffusion": diffuse}


def heat(name: str, backends: Sequence[str], rounds: int) -> list[Any]:
    torch.compiler.reset()
    jobs = {}
    for backend in backends:
        torch.manual_seed(0)
        jobs[backend] = JOBS[name](backend)
    results = {backend: job() for backend, job in jobs.items()}
    if not (error := relative_error(results["kiln"], results["eager"])) <= _TOLERANCE:
        raise RuntimeError(f"{name} is wrong: its relative error is {error:.1e}.")
    times: dict[str, list[float]] = {backend: [] for backend in backends}
    for order in itertools.islice(itertools.cycle([backends, backends[::-1]]), rounds):
        for backend in order:
            started = time.perf_counter()
            jobs[backend]()
            times[backend].append(time.perf_counter() - started)
    speedups = (f"{paired_speedup(times['eager'], times[backend]):.2f}x" for backend in backends[1:])
    return [statistics.median(times["eager"]), *speedups]


def race(names: Sequence[str], backends: Sequence[str], rounds: int) -> Rows:
    yield ["job", "eager, s", *backends[1:]]
    yield from ([name, *heat(name, backends, rounds)] for name in names)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.libraries.jobs", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--rounds", type=int, default=5, help="paired ratios for each (default: %(default)s)")
    parser.add_argument("--no-inductor", action="store_true")
    options = parser.parse_args(arguments)
    print_markdown(race(options.only, ["eager", "kiln", *["inductor"] * (not options.no_inductor)], options.rounds))
    print(f"\n{describe_machine()}")


if __name__ == "__main__":
    main()
