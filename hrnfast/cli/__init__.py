"""The ``hrnfast`` command. Each subcommand is a module here, which imports torch only when it runs."""

import sys
from collections.abc import Sequence
from importlib import import_module
from keyword import iskeyword

from hrnfast._extras import require

COMMANDS = ("demo", "train", "predict", "evaluate", "compare", "decode", "export", "import", "taxonomy")
USER_ERRORS = (ValueError, OSError, ImportError, LookupError, TypeError)


def main(args: Sequence[str] | None = None) -> None:
    """Run the command line ``args``. Always ends in SystemExit."""
    args = sys.argv[1:] if args is None else [str(arg) for arg in args]
    try:
        app = require("typer", "cli").Typer(
            no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False
        )
        app.callback(help="Classify into a taxonomy.")(lambda: None)
        for name in args[:1] if args and args[0] in COMMANDS else COMMANDS:
            identifier = f"{name}_" if iskeyword(name) else name
            module = import_module(f"hrnfast.cli.{identifier}")
            if hasattr(module, "app"):
                app.add_typer(module.app, name=name)
            else:
                app.command(name)(getattr(module, identifier))
        app(args, prog_name="hrnfast")
    except USER_ERRORS as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1)
