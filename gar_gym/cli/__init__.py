"""The ``gar`` command."""

from __future__ import annotations

import json
import sys
from collections.abc import Sequence

import tyro
from rich.console import Console

from gar_gym.cli.arguments import (
    Analyze,
    Bench,
    Collect,
    Demo,
    Diagnose,
    Distill,
    Evaluate,
    Finetune,
    Fit,
    Info,
    Report,
    Serve,
    Verify,
)


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status."""
    arguments = tyro.cli(
        Demo
        | Verify
        | Diagnose
        | Distill
        | Collect
        | Fit
        | Evaluate
        | Bench
        | Analyze
        | Report
        | Finetune
        | Serve
        | Info,
        args=argv,
        prog="gar",
        description="Distil a flow or diffusion policy into a one-pass policy with a likelihood.",
    )
    from gar_gym.cli import commands, tables  # after parsing, so that --help does not wait for torch

    try:
        result = commands.run(arguments)
    except (ValueError, TypeError, OSError, ImportError) as error:
        if arguments.traceback:
            raise
        print(f"gar: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("gar: interrupted. Run the same command to continue.", file=sys.stderr)
        return 130
    if arguments.json:
        print(json.dumps(result, indent=2))
    else:
        Console(markup=False, emoji=False, highlight=False).print(*tables.describe(result))
    return 0
