"""From a model's URL to a folder that is ready to load."""

import contextlib
import hashlib
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Collection
from pathlib import Path
from urllib.parse import unquote, urlsplit

from ..config.server import ServerSettings
from ..errors import DownloadFailed, InvalidModel, ModelNotFound, ServingError
from .durable import replacing
from .manifest import MANIFEST, Archive, is_inside, open_folder
from .unpacking import unpack

SUFFIXES = ".mar", ".tar.gz", ".tgz"
_SILENCE_SECONDS = 60
_DOWNLOAD = "download.mar"  # In a model's scratch folder, until it is registered.


class Store:
    """A folder of archives, and the URLs that may be fetched. Its methods block: call them from a thread."""

    kind: str
    not_found: type[ServingError]

    def __init__(self, settings: ServerSettings, folder: Path | None) -> None:
        self._settings, self._folder = settings, folder and folder.absolute()

    def folder_of(self, url: str, scratch: Path, is_from_operator: bool, version: str | None) -> Path:
        """The operator may name any path. A client may name only what is in the store or `allowed_urls`.

        `version` is the one that the URL had when it was saved, if it was.
        """
        if _is_remote(url):
            self._check_allowed(url)
            is_file = urlsplit(url).scheme == "file"
            path = (
                Path(unquote(urlsplit(url).path)) if is_file else self._fetch(url, scratch, is_from_operator, version)
            )
        elif is_from_operator:
            path = self._folder / url if self._folder and (self._folder / url).exists() else Path(url).absolute()
        elif is_inside(url):
            path = self._required_folder() / url
        else:
            raise self.not_found(f"Relative path is not allowed in url: {url}")
        # Unlike Path's, these do not raise on a name that is too long.
        if os.path.isdir(path):
            return path
        if not os.path.isfile(path):
            raise self.not_found(f"{self.kind} not found at: {without_credentials(url)}")
        unpack(path, scratch / "model", self._settings.max_unpacked_size)
        return scratch / "model"

    def keep(self, url: str, version: str, scratch: Path) -> None:
        """Stores a registered model's download, since the URL may be gone or hold another version by the next start."""
        if (scratch / _DOWNLOAD).exists():
            path = self._download_path(url, version)
            try:
                path.parent.mkdir(exist_ok=True)
                with (scratch / _DOWNLOAD).open("rb") as source, replacing(path) as file:
                    shutil.copyfileobj(source, file)
            except OSError as error:
                raise DownloadFailed(f"The download cannot be kept in {path.parent}: {error.strerror}.") from None
            (scratch / _DOWNLOAD).unlink(missing_ok=True)

    def forget(self, url: str, version: str, versions_left: Collection[str]) -> None:
        """Removes the copies that `version` used, unless the URL's other models need them."""
        if self._folder and _is_remote(url):
            for unused in {version, *([] if versions_left else [None])} - set(versions_left):
                with contextlib.suppress(OSError):
                    self._download_path(url, unused).unlink()

    def _required_folder(self) -> Path:
        if not self._folder:
            raise self.not_found(f"{self.kind} store has not been configured.")
        return self._folder

    def _check_allowed(self, url: str) -> None:
        if ".." in re.split(r"[/\\?]", unquote(url)):
            raise self.not_found(f"Relative path is not allowed in url: {without_credentials(url)}")
        if not any(pattern.fullmatch(url) for pattern in self._settings.allowed_urls):
            raise self.not_found(f"Given URL {without_credentials(url)} does not match any allowed URL(s)")

    def _download_path(self, url: str, version: str | None) -> Path:
        """Without a version, the copy of a URL that the operator names."""
        name = hashlib.sha256((f"{url} {version}" if version else url).encode()).hexdigest()[:16]
        return self._required_folder() / ".downloads" / f"{name}.mar"

    def _fetch(self, url: str, scratch: Path, is_from_operator: bool, version: str | None) -> Path:
        if not (is_from_operator or version):
            return self._download(url, scratch / _DOWNLOAD)
        own, shared = self._download_path(url, version), self._download_path(url, None)
        return next(filter(Path.is_file, (own, shared)), None) or self._download(url, shared)

    def _download(self, url: str, path: Path) -> Path:
        import httpx  # Most servers never download, and it is slow to import.

        shown, limit = without_credentials(url), self._settings.max_unpacked_size
        hooks = {"request": [lambda request: self._check_allowed(str(request.url))]}  # A redirect is a new URL.
        try:
            path.parent.mkdir(exist_ok=True)
            with (
                httpx.Client(follow_redirects=True, timeout=_SILENCE_SECONDS, event_hooks=hooks) as client,
                client.stream("GET", url) as response,
                replacing(path) as file,
            ):
                if not response.is_success:  # httpx's own error would quote the whole URL.
                    raise httpx.HTTPError(f"{response.status_code} {response.reason_phrase}")
                for chunk in response.iter_bytes():
                    if file.tell() + len(chunk) > limit:
                        raise DownloadFailed(f"{shown} is larger than max_unpacked_size, {limit:,} bytes.")
                    file.write(chunk)
        except (httpx.HTTPError, httpx.InvalidURL, OSError) as error:
            cause = str(error).partition("\n")[0] or type(error).__name__
            raise DownloadFailed(f"Failed to download archive from: {shown} ({cause})") from None
        return path


class ModelStore(Store):
    kind, not_found = "Model", ModelNotFound

    def __init__(self, settings: ServerSettings) -> None:
        super().__init__(settings, settings.model_store)

    def urls(self) -> list[str]:
        paths = sorted(self._required_folder().iterdir())
        return [path.name for path in paths if path.name.lower().endswith(SUFFIXES) or (path / MANIFEST).is_file()]

    def open(self, url: str, scratch: Path, is_from_operator: bool, version: str | None) -> Archive:
        return open_folder(self.folder_of(url, scratch, is_from_operator, version))


def _is_remote(url: str) -> bool:
    return bool(re.match(r"[A-Za-z][A-Za-z0-9+.-]*://", url))


def without_credentials(url: str) -> str:
    """For logs and answers. A presigned URL's query is as good as a password."""
    return re.sub(r"(?s)(?<=://)[^/?]*(?=@)|(?<=\?).+", "***", url) if _is_remote(url) else url


def install_requirements(archive: Archive, file: str, target: Path, hidden: re.Pattern[str] | None) -> None:
    """A package's build runs its own code, so it sees no more variables than a handler does, except pip's."""
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--target", str(target), "--requirement", file]
    shown = (name for name in os.environ if name.startswith("PIP_") or not (hidden and hidden.fullmatch(name)))
    environment = {name: os.environ[name] for name in shown}
    done = subprocess.run(
        command, cwd=archive.folder, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    if done.returncode:
        raise InvalidModel(f"The packages in {file} cannot be installed:\n{done.stderr[-2000:]}")
