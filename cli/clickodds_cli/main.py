"""The entry point: registers the commands, and prints expected errors without a traceback."""

import atexit
import gc
import sys
from typing import Any

import typer
from typer.core import TyperCommand

from clickodds.errors import ClickoddsError
from clickodds_cli.extras import check_dependencies
from clickodds_cli.options import NAME_LIST_METAVAR
from clickodds_cli.registry import COMMANDS


class _ValidatingCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Reject `--ignore a --ignore b`, from which the parser would silently drop `a`."""
        _, _, parsed_options = self.make_parser(ctx).parse_args(list(args))
        for option in parsed_options:
            if option.metavar == NAME_LIST_METAVAR and parsed_options.count(option) > 1:
                ctx.fail(f"Pass {option.opts[0]} once, with a comma-separated list.")
        return super().parse_args(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        check_dependencies(COMMANDS[str(self.name)])
        return super().invoke(ctx)


app = typer.Typer(
    help="Train, evaluate and serve click-through rate (CTR) prediction models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in COMMANDS.values():
    register = app.command(command.name, cls=_ValidatingCommand, rich_help_panel=command.help_panel)
    register(command.function)


def main() -> None:
    atexit.register(gc.freeze)  # A final collection over torch's objects would delay the exit.
    try:
        app()
    except ClickoddsError as error:
        sys.exit(f"error: {error}")
    except OSError as error:
        location = f"{error.filename}: " if error.filename else ""
        sys.exit(f"error: {location}{error.strerror or error}")
