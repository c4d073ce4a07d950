"""The built-in handler for text."""

from collections.abc import Hashable
from pathlib import Path
from typing import Any

import torch

from .base import BaseHandler
from .context import Context, PredictionException
from .helpers import handler_section, map_class_to_label, timed
from .models import pt2_compile_arguments
from .rows import TensorRow, payload

try:
    from transformers import AutoModelForSequenceClassification, AutoTokenizer
except ModuleNotFoundError as error:
    error.add_note("The text classifier needs transformers: pip install 'torchkiln[hf]'")
    raise


class TextClassifier(BaseHandler):
    """Serves what `save_pretrained` wrote into the archive, or the model that `handler: {model: ...}` names."""

    _may_pad = False

    def initialize(self, context: Context) -> None:
        self._adopt(context)
        folder, section = Path(context.system_properties["model_dir"]), handler_section(context)
        source = section.get("model", ".")
        if source == "." and not (folder / "config.json").is_file():
            raise FileNotFoundError(
                "text_classifier needs the files of a transformers model and its tokenizer in the archive, "
                "or `handler: {model: name}` in model-config.yaml."
            )
        source = folder / source if (folder / source).is_dir() else source
        self.tokenizer = AutoTokenizer.from_pretrained(source)
        self.model = AutoModelForSequenceClassification.from_pretrained(source).to(self.device).eval()
        config = self.model.config
        self.mapping = self.mapping or {str(index): label for index, label in config.id2label.items()}
        self.max_length = section.get("max_length") or min(
            self.tokenizer.model_max_length, getattr(config, "max_position_embeddings", 512)
        )
        self._is_exclusive = config.num_labels > 1 and config.problem_type != "multi_label_classification"
        self._may_pad = self._ignores_padding()
        if (arguments := pt2_compile_arguments(self.model_yaml_config)) is not None:
            self.model = torch.compile(self.model, **arguments)
        self.initialized = True

    @timed
    def preprocess(self, data: list[Any]) -> Any:
        groups = [_texts(row) for row in data]
        self._uses_built_in_preprocess = True
        self._examples_per_request = [len(group) for group in groups] if isinstance(data[0], TensorRow) else None
        return self._tokenized([text for group in groups for text in group])

    @timed
    def postprocess(self, data: Any) -> list[Any]:
        scores = data.logits.softmax(-1) if self._is_exclusive else data.logits.sigmoid()
        return map_class_to_label(scores.tolist(), self.mapping)

    def _key_of_row(self, row: Any) -> Hashable:
        texts = _texts(row)
        has_tokens = bool(texts) and all(text.strip() for text in texts)  # Or the model could see only padding.
        return True if self._may_pad and has_tokens and self._may_share_examples(len(texts)) else None

    def _tokenized(self, texts: list[str]) -> Any:
        options = {"padding": len(texts) > 1, "truncation": True, "max_length": self.max_length}
        return self.tokenizer(texts, return_tensors="pt", **options)

    def _ignores_padding(self) -> bool:
        """A mask hides padding from attention only: not from convolutions, Fourier layers or absolute positions."""
        short, long = "A short text.", "A longer text, beside which the short one is padded. " * 10
        with torch.inference_mode():
            try:
                alone, padded = (
                    self.model(**self._tokenized(texts).to(self.device)).logits[0] for texts in ([short], [short, long])
                )
            except ValueError:  # The tokenizer or the model has no padding token.
                return False
        rounding = max(1e-5, 4 * torch.finfo(alone.dtype).eps)
        return bool((alone - padded).abs().max() <= rounding * alone.abs().max())


def _texts(row: Any) -> list[str]:
    if not isinstance(row, TensorRow):
        return [_text(payload(row))]
    given = next(iter(row.inputs.values()))
    return [_text(each) for each in ([given] if isinstance(given, bytearray) else given.ravel().tolist())]


def _text(given: Any) -> str:
    given = given.get("text") if isinstance(given, dict) else given
    try:
        return given if isinstance(given, str) else str(given, "utf-8-sig")
    except (TypeError, UnicodeError) as error:
        raise PredictionException('The input must be UTF-8 text, or JSON such as {"text": "..."}.', 400) from error
