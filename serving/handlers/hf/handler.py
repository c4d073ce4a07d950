"""Works out what a checkpoint is for, and hands each of OpenAI's routes to the part that answers it."""

import json
import os
from collections.abc import Callable
from typing import Any

from ..context import Context
from ..helpers import handler_section
from ..rows import payload
from .parameters import Refusal

_EXTRA = "av", "llguidance", "sentence_transformers", "transformers"
Routes = dict[str, Callable[[Any, Context], Any]]  # By path. Each takes a request's body.


class HuggingFace:
    """Its calls overlap, each in a thread, and meet in the engine's steps or the encoder's batches."""

    idempotent = True

    def initialize(self, context: Context) -> None:
        section, gpu = handler_section(context), context.system_properties["gpu_id"]
        source, folder = section["model"], context.system_properties["model_dir"]
        source = os.path.join(folder, source) if source.startswith("./") else source
        options = {"quantize": section["quantize"]} if section.get("quantize") else {}
        self._name = section.get("name", context.model_name)
        try:
            self._routes = _routes_for(source, self._name, options, "cpu" if gpu is None else f"cuda:{gpu}")
        except ModuleNotFoundError as error:
            if error.name not in _EXTRA:
                raise
            raise ModuleNotFoundError(f"--hf needs {error.name}: pip install 'torchkiln[hf]'") from None

    def handle(self, rows: list[Any], context: Context) -> list[Any]:
        path = context.get_request_header(0, "url_path") or next(iter(self._routes))
        try:
            if path not in self._routes:
                raise Refusal(f"{self._name} answers at /{' and /'.join(self._routes)}, and not at /{path}.", "model")
            result = self._routes[path](rows[0] if "file" in rows[0] else _document(payload(rows[0])), context)
        except Refusal as refusal:
            context.set_response_status(400)
            kind = {"type": "invalid_request_error", "param": refusal.param, "code": refusal.code}
            result = {"error": {"message": str(refusal), **kind}}
        if isinstance(result, dict):
            context.set_response_content_type(0, "application/json")
            return [json.dumps(result, separators=(",", ":"))]
        return [result]


def _document(body: Any) -> Any:
    try:
        return json.loads(body) if isinstance(body, str | bytearray) else body
    except (ValueError, RecursionError) as error:
        raise Refusal(f"The body is not valid JSON: {error}") from None


def _routes_for(source: str, name: str, options: dict[str, Any], device: str) -> Routes:
    import transformers

    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.from_pretrained(source)
    architecture = (config.architectures or [""])[0]
    if architecture.endswith("ForSequenceClassification"):
        from .encoders import Reranker

        return {"v1/rerank": Reranker(source, name, options, device).rerank}
    # An embedder may be built on a language model, and then only sentence-transformers' file says so.
    is_embedder = transformers.utils.cached_file(source, "modules.json", _raise_exceptions_for_missing_entries=False)
    if is_embedder or not architecture.endswith(("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")):
        from .encoders import Embedder

        return {"v1/embeddings": Embedder(source, name, options, device).embed}
    if type(config) in transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING:
        from .transcription import Transcriber

        return {"v1/audio/transcriptions": Transcriber(source, options).transcribe}
    from .generation import Generator

    generator = Generator(source, name, options, config)
    return {"v1/chat/completions": generator.chat, "v1/completions": generator.complete}
