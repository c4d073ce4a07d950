"""Finding and running the C++ compiler."""

import functools
import os
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass

from .errors import BuildError, SettingError

CANDIDATES = ("g++", "c++", "clang++")

MISSING_COMPILER_ADVICE = (
    "Install GCC or Clang: `apt install g++` on Debian and Ubuntu, `dnf install gcc-c++` on Fedora and RHEL, "
    "`xcode-select --install` on macOS, MinGW-w64 on Windows. CXX, if set, must name the compiler to use."
)


@dataclass(frozen=True)
class Compiler:
    command: tuple[str, ...]

    def __str__(self) -> str:
        return shlex.join(self.command)

    @functools.cached_property
    def identity(self) -> str:
        """Changes when the compiler does. It is read from the file system."""
        return shlex.join(_identify(word) for word in self.command)

    @functools.cached_property
    def version(self) -> str:
        return self.run(["--version"]).partition("\n")[0]

    @property
    def is_clang(self) -> bool:
        # The name does not tell: on macOS, g++ is Clang.
        return "clang" in self.version.lower()

    def run(self, arguments: Sequence[str]) -> str:
        """Returns what the compiler printed, or raises it as a BuildError."""
        command = [*self.command, *arguments]
        environment = os.environ | {"LC_ALL": "C"}  # Messages are read here, too.
        if any(argument.startswith("-fsanitize") for argument in command):
            # A sanitizer preloaded for the kernels' sake would fail the compiler for its own leaks.
            environment.pop("LD_PRELOAD", None)
        try:
            done = subprocess.run(
                command,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env=environment,
                text=True,
                errors="replace",
            )
        except OSError as error:
            raise BuildError(f"{self} did not start: {error}") from error
        if done.returncode != 0:
            raise BuildError(f"$ {shlex.join(command)}\n{done.stdout}(exit status {done.returncode})")
        return done.stdout


def find_compiler() -> Compiler | None:
    """$CXX if it is set, else the first of g++, c++ and clang++ on the PATH that works.

    A $CXX that does not exist is never replaced by another compiler; `missing_compiler_message` names it.
    """
    chosen = split_setting("CXX")
    for program, *arguments in [chosen] if chosen else [(name,) for name in CANDIDATES]:
        if path := shutil.which(os.path.expanduser(program)):
            compiler = Compiler((os.path.abspath(path), *arguments))
            if chosen or _works(compiler):
                return compiler
    return None


def _works(compiler: Compiler) -> bool:
    """Until the developer tools are installed, macOS has stubs of these names that only fail."""
    try:
        return bool(compiler.version)
    except BuildError:
        return False


def missing_compiler_message() -> str:
    """Why `find_compiler` found nothing, and what to do about it."""
    if chosen := split_setting("CXX"):
        return f"No C++ compiler: CXX names {chosen[0]!r}, which is not a program here. {MISSING_COMPILER_ADVICE}"
    return f"No C++ compiler: none of {', '.join(CANDIDATES)} is on the PATH and works. {MISSING_COMPILER_ADVICE}"


def split_setting(name: str) -> tuple[str, ...]:
    """The words of an environment variable, quoted as in a shell."""
    value = os.environ.get(name, "")
    try:
        return tuple(
            shlex.split(value.replace("\\", "\\\\") if os.sep == "\\" else value)
        )  # Paths keep their separators.
    except ValueError as error:
        raise SettingError(f"{name} is {value!r}: {error}") from error


def _identify(word: str) -> str:
    # Any word may be the real compiler, as in `ccache g++`.
    path = shutil.which(word)
    if path is None:
        return word
    status = os.stat(path)
    return f"{os.path.realpath(path)}:{status.st_size}:{status.st_mtime_ns}"
