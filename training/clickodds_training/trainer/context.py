"""The runtime environment of a fit: everything except its data and its model."""

from dataclasses import dataclass, field
from typing import Self

from clickodds_training.config.settings import Precision, Settings
from clickodds_training.progress import ProgressReporter
from clickodds_training.trainer.checkpoints import CheckpointManager
from clickodds_training.trainer.distributed import DistributedContext


@dataclass(frozen=True)
class TrainerContext:
    """By default: one CPU process, with no progress output and no checkpoints."""

    seed: int = 0
    device: str = "cpu"
    precision: Precision = "auto"
    progress: ProgressReporter = field(default_factory=ProgressReporter)
    checkpoints: CheckpointManager = field(default_factory=CheckpointManager)
    distributed: DistributedContext = field(default_factory=DistributedContext)

    @classmethod
    def from_settings(
        cls,
        settings: Settings,
        progress: ProgressReporter | None = None,
        checkpoints: CheckpointManager | None = None,
        distributed: DistributedContext | None = None,
    ) -> Self:
        return cls(
            settings.seed,
            settings.device,
            settings.precision,
            progress or ProgressReporter(),
            checkpoints or CheckpointManager(),
            distributed or DistributedContext(),
        )
