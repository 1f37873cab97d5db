"""Creates the gradient trainer if PyTorch is installed, without importing it otherwise."""

from importlib.util import find_spec

from clickodds.artifacts.bundle import Bundle
from clickodds.learning.state import GradientTrainer


def create_trainer(bundle: Bundle) -> GradientTrainer | None:
    has_torch = find_spec("torch") is not None
    if not (has_torch and bundle.manifest.training.members):
        return None
    from clickodds_training.online.gradient_trainer import TorchTrainer

    return TorchTrainer(bundle)
