"""Speech to text."""

import contextlib
import io
from collections.abc import Iterator
from typing import Any

import av
import numpy as np

from torchkiln.torch_ext import Engine

from ..context import Context
from .parameters import Refusal, Transcription

MAX_MINUTES = 30
_RATE, _WINDOW_SECONDS, _SEARCH_SECONDS = 16_000, 30, 5
_FRAME = _RATE // 10
# Others, such as playlists, would make FFmpeg open the files or addresses that they name.
_CONTAINERS = "wav,flac,mp3,ogg,mov,matroska,aac,aiff,mpeg"


class Transcriber:
    def __init__(self, source: str, options: dict[str, Any]) -> None:
        self._engine = Engine.from_pretrained(source, options)
        self._engine.generate(np.zeros(_RATE, np.float32), max_new_tokens=1)  # It imports the feature extractor.

    def transcribe(self, form: Any, context: Context) -> Any:
        if not isinstance(form, dict) or not isinstance(form.get("file"), bytearray):
            raise Refusal("Send a multipart form, with the audio as `file`.", "file")
        fields = {key: each.decode(errors="replace") for key, each in form.items() if isinstance(each, bytearray)}
        given, texts = Transcription.read(fields | {"file": bytes(form["file"])}), []
        settings = {"temperature": given.temperature, "language": given.language and given.language.lower()}
        for window in _windows(_decoded(given.file)):
            try:
                stream = self._engine.stream(window, self._engine.context, **settings)  # type: ignore[arg-type]
            except ValueError as error:
                raise Refusal(str(error)) from None
            with stream:
                context.on_abandoned(stream.close)
                texts.append("".join(stream).strip())
            context.keep_alive()
        if given.response_format == "json":
            return {"text": " ".join(filter(None, texts))}
        context.set_response_content_type(0, "text/plain; charset=utf-8")
        return " ".join(filter(None, texts)) + "\n"


def _decoded(file: bytes) -> np.ndarray:
    """One channel at the model's rate."""
    pieces, samples, resampler = [], 0, av.AudioResampler("flt", "mono", _RATE)
    with contextlib.suppress(av.FFmpegError, IndexError, ValueError):
        with av.open(io.BytesIO(file), "r", options={"format_whitelist": _CONTAINERS}) as container:
            for frame in container.decode(audio=0):
                pieces += [each.to_ndarray()[0] for each in resampler.resample(frame)]
                if (samples := samples + frame.samples / frame.sample_rate) > 60 * MAX_MINUTES:
                    raise Refusal(f"The audio is longer than {MAX_MINUTES} minutes.", "file", "audio_too_long")
        return np.concatenate(pieces + [each.to_ndarray()[0] for each in resampler.resample(None)])
    raise Refusal("The file is empty, damaged, or no audio in wav, flac, mp3, ogg, m4a, mp4 or webm.", "file")


def _windows(audio: np.ndarray) -> Iterator[np.ndarray]:
    """The model hears half a minute at a time. Each cut lies at the quietest moment near that, to spare the words."""
    while len(audio) > (longest := _WINDOW_SECONDS * _RATE):
        start = longest - _SEARCH_SECONDS * _RATE
        cut = start + _FRAME * int(np.square(audio[start:longest]).reshape(-1, _FRAME).sum(1).argmin()) + _FRAME // 2
        yield audio[:cut]
        audio = audio[cut:]
    yield audio
