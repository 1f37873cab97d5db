"""Reading click logs and training models on them."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from clickodds_training.pipelines.training import train

__all__ = ["train"]


def __getattr__(name: str) -> Any:
    """Import `train` lazily: it loads torch, which evaluation and scoring do not need."""
    if name == "train":
        from clickodds_training.pipelines.training import train

        return train
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
