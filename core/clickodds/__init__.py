"""Score rows with a trained clickodds model."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from clickodds.errors import BundleError, ClickoddsError, InputError

if TYPE_CHECKING:
    from clickodds.client.http_client import Client
    from clickodds.inference.predictor import Predictor

__all__ = ["BundleError", "ClickoddsError", "Client", "InputError", "Predictor"]

# Imported on first use, so that `clickodds --help` does not load numba and onnxruntime.
_LAZY_MODULES = {
    "Client": "clickodds.client.http_client",
    "Predictor": "clickodds.inference.predictor",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module 'clickodds' has no attribute {name!r}")
    return getattr(import_module(_LAZY_MODULES[name]), name)
