"""Adds the options of `train` to the other commands that train models."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from clickodds_cli.commands.train import run_train

CommandT = TypeVar("CommandT", bound=Callable[..., None])
_TRAIN_ONLY_PARAMETERS = ("context", "out", "model", "warm_start", "report")


def add_training_options(*excluded_names: str) -> Callable[[CommandT], CommandT]:
    """Replace `**options` in a command's signature, which Typer reads, by `train`'s parameters."""

    def decorate(command: Any) -> Any:
        *parameters, _ = inspect.signature(command).parameters.values()
        skipped_names = {*_TRAIN_ONLY_PARAMETERS, *excluded_names}
        skipped_names |= {parameter.name for parameter in parameters}
        parameters += [
            parameter
            for parameter in inspect.signature(run_train).parameters.values()
            if parameter.name not in skipped_names
        ]
        command.__signature__ = inspect.Signature(parameters)
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return command

    return decorate
