"""`torchkiln cache`"""

import typer

from torchkiln.torch_ext.toolchain import SettingError, current_cache

from .messages import errors_as_messages

app = typer.Typer(no_args_is_help=True, help="Look at or empty the cache of built kernels.")


@app.command()
def info() -> None:
    """Show where the cache is and how full."""
    with errors_as_messages(SettingError):
        cache = current_cache()
        usage = cache.usage()
    typer.echo(f"folder     {cache.folder}")
    typer.echo(f"libraries  {usage.libraries}")
    typer.echo(f"size       {format_size(usage.bytes)}")
    typer.echo(f"limit      {format_size(cache.limit)}")


@app.command()
def clear() -> None:
    """Delete the built kernels. Other files in the folder stay."""
    with errors_as_messages(SettingError):
        cache = current_cache()
        removed = cache.clear()
    noun = "library" if removed.libraries == 1 else "libraries"
    typer.echo(f"Removed {removed.libraries} {noun} ({format_size(removed.bytes)}) from {cache.folder}")


def format_size(size: int) -> str:
    for unit, scale in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size} B"
