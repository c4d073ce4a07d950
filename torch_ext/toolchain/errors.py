"""What the toolchain raises."""

from pathlib import Path


class SettingError(ValueError):
    """An environment variable holds a value that makes no sense."""


class BuildError(RuntimeError):
    """A source did not compile, or the result did not load."""

    def __init__(self, output: str, source_path: Path | None = None) -> None:
        super().__init__(output, source_path)
        self.output = output
        self.source_path = source_path

    def __str__(self) -> str:
        kept = f"\nThe source is kept at {self.source_path}" if self.source_path else ""
        return f"Could not build a C++ kernel:\n{self.output.rstrip()}{kept}"
