"""Progress bars, on standard error."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn


@contextmanager
def progress_bar(description: str, total: int | None, show: bool = True) -> Iterator[Callable[[int], None]]:
    """Yield a function that advances the bar. ``total`` is None where the end is not known."""
    # No markup: a description may hold a name that the user chose.
    columns = (
        TextColumn("{task.description}", markup=False),
        *Progress.get_default_columns()[1:],
        MofNCompleteColumn(),
        TimeElapsedColumn(),
    )
    console = Console(stderr=True, quiet=not show)
    with Progress(
        *columns, console=console, disable=not show, refresh_per_second=2, redirect_stdout=False
    ) as bar:
        yield partial(bar.advance, bar.add_task(description, total=total))
