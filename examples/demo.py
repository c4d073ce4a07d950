"""Embeds a few sentences with pretrained MiniLM, in eager PyTorch and through the kiln backend."""

import itertools
import statistics
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = [
    "The potter fires her clay bowls in a kiln.",
    "A compiler turns programs into machine code.",
    "Ceramics harden when they are baked in a very hot oven.",
    "The night train to Vienna leaves at nine.",
    "Source files are translated to native instructions.",
    "Our cat sleeps on the warm windowsill.",
]


class Embedder(nn.Module):
    """Token ids to unit vectors, by averaging over each sentence's tokens."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder = transformers.AutoModel.from_pretrained(MODEL)

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        tokens = self.encoder(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
        mask = attention_mask.unsqueeze(-1)
        return F.normalize((tokens * mask).sum(1) / mask.sum(1), dim=1)


def seconds(call: Callable[[], object]) -> float:
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


@torch.no_grad()
def main() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print(f"Loading {MODEL} (a 90 MB download the first time)")
    batch = transformers.AutoTokenizer.from_pretrained(MODEL)(SENTENCES, padding=True, return_tensors="pt")
    inputs = batch["input_ids"], batch["attention_mask"]
    model = Embedder().eval()

    compiled = torch.compile(model, backend="kiln")
    print(f"First call, with compilation: {seconds(lambda: compiled(*inputs)):.1f} s")

    expected, embeddings = model(*inputs), compiled(*inputs)
    error = (embeddings - expected).abs().max() / expected.abs().max()

    # In turns, so that a change in the machine's speed reaches both.
    rounds = [(seconds(lambda: model(*inputs)), seconds(lambda: compiled(*inputs))) for _ in range(50)]
    eager, kiln = (statistics.median(times) for times in zip(*rounds))
    print(f"\n{len(SENTENCES)} sentences of {inputs[0].shape[1]} tokens; threads: {torch.get_num_threads()}")
    print(f"  eager {eager * 1e3:7.2f} ms")
    print(f"  kiln  {kiln * 1e3:7.2f} ms   {eager / kiln:.2f}x as fast, relative error {error:.1e}")

    similarity = (embeddings @ embeddings.T).tolist()
    pairs = sorted(((similarity[i][j], i, j) for i, j in itertools.combinations(range(len(SENTENCES)), 2)))
    print("\nClosest in meaning:")
    for score, i, j in reversed(pairs[-2:]):
        print(f"  {score:.2f}  {SENTENCES[i]}\n        {SENTENCES[j]}")


if __name__ == "__main__":
    main()
