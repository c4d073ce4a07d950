"""From a model's URL to a folder that is ready to load."""

import hashlib
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from urllib.parse import unquote, urlsplit

from ..config.server import ServerSettings
from ..errors import DownloadFailed, InvalidModel, ModelNotFound
from .manifest import MANIFEST, Archive, is_inside, open_folder
from .unpacking import unpack

SUFFIXES = ".mar", ".tar.gz", ".tgz"
_SILENCE_SECONDS = 60


class ModelStore:
    """Its methods block: call them from a thread."""

    def __init__(self, settings: ServerSettings) -> None:
        self._settings = settings
        self._folder = settings.model_store and settings.model_store.absolute()

    def urls(self) -> list[str]:
        paths = sorted(self._required_folder().iterdir())
        return [path.name for path in paths if path.name.lower().endswith(SUFFIXES) or (path / MANIFEST).is_file()]

    def open(self, url: str, scratch: Path, is_from_operator: bool, is_restored: bool) -> Archive:
        """The operator may name any path. A client may name only what is in the store or `allowed_urls`."""
        if _is_remote(url):
            self._check_allowed(url)
            is_file = urlsplit(url).scheme == "file"
            path = Path(unquote(urlsplit(url).path)) if is_file else self._download(url, is_restored)
        elif is_from_operator:
            path = self._folder / url if self._folder and (self._folder / url).exists() else Path(url).absolute()
        elif is_inside(url):
            path = self._required_folder() / url
        else:
            raise ModelNotFound(f"Relative path is not allowed in url: {url}")
        # Unlike Path's, these do not raise on a name that is too long.
        if os.path.isdir(path):
            return open_folder(path)
        if not os.path.isfile(path):
            raise ModelNotFound(f"Model not found at: {url}")
        unpack(path, scratch / "model", self._settings.max_unpacked_size)
        return open_folder(scratch / "model")

    def forget(self, url: str) -> None:
        if self._folder and _is_remote(url):
            self._download_path(url).unlink(missing_ok=True)

    def _required_folder(self) -> Path:
        if not self._folder:
            raise ModelNotFound("Model store has not been configured.")
        return self._folder

    def _check_allowed(self, url: str) -> None:
        if ".." in re.split(r"[/\\?]", unquote(url)):
            raise ModelNotFound(f"Relative path is not allowed in url: {url}")
        if not any(pattern.fullmatch(url) for pattern in self._settings.allowed_urls):
            raise ModelNotFound(f"Given URL {url} does not match any allowed URL(s)")

    def _download_path(self, url: str) -> Path:
        return self._required_folder() / ".downloads" / f"{hashlib.sha256(url.encode()).hexdigest()[:16]}.mar"

    def _download(self, url: str, may_reuse: bool) -> Path:
        """The copy stays in the store, since the URL may be gone by the next start."""
        import httpx  # Most servers never download, and it is slow to import.

        path, limit = self._download_path(url), self._settings.max_unpacked_size
        if may_reuse and path.is_file():
            return path
        hooks = {"request": [lambda request: self._check_allowed(str(request.url))]}  # A redirect is a new URL.
        try:
            path.parent.mkdir(exist_ok=True)
            with (
                tempfile.TemporaryDirectory(dir=path.parent) as partial,
                httpx.Client(follow_redirects=True, timeout=_SILENCE_SECONDS, event_hooks=hooks) as client,
                client.stream("GET", url) as response,
            ):
                response.raise_for_status()
                with Path(partial, "download").open("wb") as file:
                    for chunk in response.iter_bytes():
                        if file.tell() + len(chunk) > limit:
                            raise DownloadFailed(f"{url} is larger than max_unpacked_size, {limit:,} bytes.")
                        file.write(chunk)
                return Path(partial, "download").replace(path)
        except (httpx.HTTPError, httpx.InvalidURL, OSError) as error:
            cause = str(error).partition("\n")[0] or type(error).__name__
            raise DownloadFailed(f"Failed to download archive from: {url} ({cause})") from None


def _is_remote(url: str) -> bool:
    return bool(re.match(r"[A-Za-z][A-Za-z0-9+.-]*://", url))


def install_requirements(archive: Archive, file: str, target: Path) -> None:
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--target", str(target), "--requirement", file]
    done = subprocess.run(command, cwd=archive.folder, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if done.returncode:
        raise InvalidModel(f"The packages in {file} cannot be installed:\n{done.stderr[-2000:]}")
