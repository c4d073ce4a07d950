"""The built-in handler for text."""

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
    error.add_note("The text classifier needs transformers: pip install transformers")
    raise


class TextClassifier(BaseHandler):
    """Serves what `save_pretrained` wrote into the archive, or the model that `handler: {model: ...}` names."""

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
        if (arguments := pt2_compile_arguments(self.model_yaml_config)) is not None:
            self.model = torch.compile(self.model, **arguments)
        self.initialized = True

    @timed
    def preprocess(self, data: list[Any]) -> Any:
        if isinstance(data[0], TensorRow):
            inputs = [next(iter(row.inputs.values())) for row in data]
            groups = [[each] if isinstance(each, bytearray) else list(each.flat) for each in inputs]
            self._examples_per_request = [len(group) for group in groups]
            texts = [_text(each) for group in groups for each in group]
        else:
            texts = [_text(payload(row)) for row in data]
        return self.tokenizer(texts, padding=True, truncation=True, max_length=self.max_length, return_tensors="pt")

    @timed
    def postprocess(self, data: Any) -> list[Any]:
        scores = data.logits.softmax(-1) if self._is_exclusive else data.logits.sigmoid()
        return map_class_to_label(scores.tolist(), self.mapping)


def _text(given: Any) -> str:
    given = given.get("text") if isinstance(given, dict) else given
    try:
        return given if isinstance(given, str) else str(given, "utf-8-sig")
    except (TypeError, UnicodeError) as error:
        raise PredictionException('The input must be UTF-8 text, or JSON such as {"text": "..."}.', 400) from error
