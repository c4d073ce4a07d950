"""Finds a checkpoint, reads it, and names the engine that was built from it."""

import contextlib
import importlib.util
import logging
import os
import warnings
from collections.abc import Callable, Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from ..storage import Contents, read_archive
from ..targets import cpu_target
from ..toolchain import current_cache, current_isa
from ..toolchain.flags import digest, package_digest
from . import FORMAT, VERSION

logger = logging.getLogger("torchkiln.engine")
_TOKENIZER_FILES = "tokenizer.json", "tokenizer_config.json", "tokenizer.model", "spiece.model", "vocab.json"


def _stamps(paths: list[Path]) -> list[str]:
    found = ((path, path.stat()) for path in sorted(paths) if path.is_file())
    return [f"{path} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}" for path, status in found]


class Checkpoint:
    def __init__(
        self, name: str | os.PathLike[str], revision: str | None, trust_remote_code: bool, dtype: torch.dtype | None
    ) -> None:
        self.name, self.dtype, self.trusts = os.path.expanduser(name), dtype or "auto", trust_remote_code is True
        self.revision = revision
        if not importlib.util.find_spec("transformers"):
            raise ImportError("Reading a checkpoint needs transformers: pip install 'torchkiln[hf]'")
        if (folder := Path(self.name)).is_dir():
            if not (folder / "config.json").is_file():
                raise FileNotFoundError(f"{folder} has no config.json, so it is no checkpoint of transformers.")
            self.identity = _stamps(list(folder.resolve().iterdir()))
        elif folder.exists():
            raise NotADirectoryError(
                f"{folder} is a file, and no checkpoint's folder. Engine.load opens a saved engine."
            )
        else:
            self.identity = [self.name, self._commit()]

    def _commit(self) -> str:
        from huggingface_hub import errors, hf_hub_download

        try:
            return Path(hf_hub_download(self.name, "config.json", revision=self.revision)).parent.name
        except (errors.HFValidationError, errors.HfHubHTTPError, errors.EntryNotFoundError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise FileNotFoundError(
                f"{self.name} is neither a folder nor a model that the hub gives: {cause}"
            ) from error

    def cached_path(self, options: Mapping[str, Any] | None, cache_dtype: torch.dtype | None) -> Path | None:
        """None where the engine depends on more than this can name: a profile, or code from elsewhere."""
        if not isinstance(options or {}, Mapping):
            raise TypeError(f"options takes a dict, such as {{'quantize': 'int8'}}, not {options!r:.40}.")
        given = {name: value for name, value in (options or {}).items() if value is not None}
        if self.trusts or given.get("target") == "triton" or not isinstance(given.get("quantize"), str | None):
            return None
        machine = current_isa().name, sorted(cpu_target(1).half_products), cpu_target(1).has_tiles
        settings = (
            sorted(given.items()),
            self.dtype,
            cache_dtype,
            machine,
            *map(metadata.version, ("torch", "transformers")),
        )
        return current_cache().engine_path(digest([*self.identity, package_digest(), repr(settings)]))

    def recall(self, path: Path) -> Contents | None:
        try:
            contents, _ = read_archive(path, FORMAT, VERSION)
        except (OSError, ValueError):  # A damaged one is built again.
            return None
        with contextlib.suppress(OSError):  # A read-only cache still serves what it has.
            os.utime(path)
        if warning := contents.manifest.get("warning"):  # As when it was built.
            warnings.warn(warning, RuntimeWarning, 3)
        return contents

    def keep(self, path: Path, save: Callable[[Path], None]) -> bool:
        logger.info("Saving it for the next start")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            save(path)
            current_cache().evict_engines(keeping=path)
        except OSError as error:
            warnings.warn(
                f"torchkiln cannot keep this engine, so the next start builds it again: {error}", RuntimeWarning, 3
            )
            return False
        return True

    def read(self, options: Mapping[str, Any] | None) -> tuple[Any, Any]:
        """The model, and its tokenizer if it has one. What would be refused later is refused before the weights."""
        import transformers

        from ..options import parse_options
        from .building import build, models

        parse_options(options)
        logger.info("Reading %s", self.name)
        where = {"revision": self.revision, "trust_remote_code": self.trusts}
        config = transformers.AutoConfig.from_pretrained(self.name, **where)
        kinds = [(transformers.AutoModelForCausalLM, transformers.MODEL_FOR_CAUSAL_LM_MAPPING)]
        if config.is_encoder_decoder:
            kinds = [
                (transformers.AutoModelForSeq2SeqLM, transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING),
                (transformers.AutoModelForSpeechSeq2Seq, transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING),
            ]
        loader, classes = next(((auto, known) for auto, known in kinds if type(config) in known), kinds[0])
        if not self.trusts:
            if type(config) not in classes:
                raise ValueError(
                    f"Engine cannot serve {self.name}: a {config.model_type} model does not generate text."
                )
            with build.refusing(classes[type(config)]):
                models.require_servable(classes[type(config)], config)
        model, report = loader.from_pretrained(self.name, dtype=self.dtype, output_loading_info=True, **where)
        if missing := sorted(report["missing_keys"]):
            raise ValueError(f"Engine cannot serve {self.name}: it has no {missing[0]}, which would be left random.")
        has_tokenizer = not os.path.isdir(self.name) or any(Path(self.name, each).exists() for each in _TOKENIZER_FILES)
        tokenizer = transformers.AutoTokenizer.from_pretrained(self.name, **where) if has_tokenizer else None
        if tokenizer is not None and not hasattr(tokenizer, "backend_tokenizer"):
            warnings.warn(f"{self.name} has no tokenizer.json, so its engine takes and gives token ids.", stacklevel=3)
            return model, None
        return model, tokenizer
