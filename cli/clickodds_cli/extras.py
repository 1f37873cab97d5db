"""Checks that a command's optional dependencies are installed."""

from importlib.util import find_spec

from clickodds.errors import ClickoddsError
from clickodds_cli.registry import CommandSpec

MODULES_BY_EXTRA = {
    "serve": (
        *("fastapi", "fastapi_offline", "httptools", "joblib", "onnx", "prometheus_client"),
        *("pydantic_settings", "pythonjsonlogger", "redis", "starlette", "uvicorn", "uvloop"),
    ),
    "train": ("jinja2", "matplotlib", "onnx", "onnxscript", "threadpoolctl", "torch"),
}


def check_dependencies(command: CommandSpec) -> None:
    """Fail early, because some modules are first imported in a worker or after training."""
    modules = command.modules or [
        module for extra in command.extras for module in MODULES_BY_EXTRA[extra]
    ]
    if missing := [module for module in modules if not find_spec(module)]:
        extras = ",".join(command.extras)
        raise ClickoddsError(
            f"{command.name} needs the {extras} extra ({missing[0]} is missing); "
            f"in a clone of clickodds, run: pip install '.[{extras}]'"
        )
