"""The list of commands, in the order of `--help`."""

from collections.abc import Callable
from dataclasses import dataclass

from clickodds_cli.commands.backtest import run_backtest
from clickodds_cli.commands.compare import run_compare
from clickodds_cli.commands.demo import run_demo
from clickodds_cli.commands.evaluate import run_evaluate
from clickodds_cli.commands.export import run_export
from clickodds_cli.commands.generate import run_generate
from clickodds_cli.commands.inspect import run_inspect
from clickodds_cli.commands.learn import run_learn
from clickodds_cli.commands.load_history import run_load_history
from clickodds_cli.commands.neighbors import run_neighbors
from clickodds_cli.commands.openrtb import run_openrtb
from clickodds_cli.commands.paper_table import run_paper_table
from clickodds_cli.commands.publish import run_publish
from clickodds_cli.commands.refresh import run_refresh
from clickodds_cli.commands.replay import run_replay
from clickodds_cli.commands.score import run_score
from clickodds_cli.commands.serve import run_serve
from clickodds_cli.commands.train import run_train

_GETTING_STARTED, _TRAINING = "Getting started", "Training and evaluation"
_SERVING, _OTHER = "Serving", "Other commands"


@dataclass(frozen=True)
class CommandSpec:
    name: str
    function: Callable[..., None]
    """Typer derives the options from its signature, and the help text from its docstring."""
    help_panel: str
    extras: tuple[str, ...] = ()
    """The optional dependency groups that the command requires."""
    modules: tuple[str, ...] | None = None
    """The required modules, if the command needs only a subset of `extras`."""


COMMANDS = {
    command.name: command
    for command in (
        CommandSpec("demo", run_demo, _GETTING_STARTED, extras=("serve", "train")),
        CommandSpec("generate", run_generate, _GETTING_STARTED),
        CommandSpec("train", run_train, _TRAINING, extras=("train",)),
        CommandSpec("refresh", run_refresh, _TRAINING),
        CommandSpec("evaluate", run_evaluate, _TRAINING),
        CommandSpec("backtest", run_backtest, _TRAINING, extras=("train",), modules=("onnx",)),
        CommandSpec("score", run_score, _TRAINING),
        CommandSpec("inspect", run_inspect, _TRAINING),
        CommandSpec("compare", run_compare, _TRAINING, extras=("train",)),
        CommandSpec("serve", run_serve, _SERVING, extras=("serve",)),
        CommandSpec("learn", run_learn, _SERVING, extras=("serve",)),
        CommandSpec("publish", run_publish, _SERVING, extras=("serve",)),
        CommandSpec("replay", run_replay, _SERVING),
        CommandSpec("openrtb", run_openrtb, _SERVING),
        CommandSpec("load-history", run_load_history, _SERVING, extras=("serve",)),
        CommandSpec("export", run_export, _OTHER, extras=("train",), modules=("onnx",)),
        CommandSpec("neighbours", run_neighbors, _OTHER, extras=("train",)),
        CommandSpec("paper-table", run_paper_table, _OTHER, extras=("train",)),
    )
}
