"""The hyperparameters of one model: architecture, pre-training, optimizer and trainer."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PositiveInt

from clickodds.schema.base import FrozenModel

Activation = Literal["tanh", "relu", "sigmoid"]
FieldSizes = Annotated[
    tuple[tuple[str, Annotated[int, Field(ge=1, le=1024)]], ...],
    BeforeValidator(lambda sizes: tuple(sizes.items()) if isinstance(sizes, dict) else sizes),
]
"""Configured as a mapping, and stored as pairs so that hyperparameters are hashable."""


class ArchitectureConfig(FrozenModel):
    """The structure and initialization of a model."""

    model: str = "fnn"
    factors: int = Field(default=10, ge=1, le=1024)
    """The dimension of an embedding's latent vector, without its linear weight."""
    hidden: tuple[PositiveInt, ...] = Field(default=(300, 100), min_length=1)
    """Hidden layer sizes."""
    activation: Activation = "tanh"
    dropout: float = Field(default=0.2, ge=0, lt=1)
    """The probability of dropping a hidden unit."""
    cross_layers: int = Field(default=2, ge=1, le=16)
    """The number of cross layers in DCN-V2."""
    experts: int = Field(default=1, ge=1, le=16)
    """Copies of the statistics network's last hidden layer, mixed by one gate per target (MMoE)."""
    field_sizes: FieldSizes = ()
    """Per-field overrides of `factors` in user-item models."""
    user_dropout: float = Field(default=0.8, ge=0, lt=1)
    """The probability of zeroing a training row's user embedding in user-item models."""
    history_length: int = Field(default=50, ge=1, le=500)
    attention_heads: int = Field(default=4, ge=1, le=32)
    head_size: int = Field(default=8, ge=1, le=128)
    start: Literal["fm", "fm-table", "random"] = "fm"
    """Initialization: from a trained FM's embeddings and logits, its embeddings only, or random."""
    init_scale: float = Field(default=0.01, gt=0)
    """The standard deviation of randomly initialized embeddings."""


class PretrainingConfig(FrozenModel):
    """Unsupervised pre-training."""

    pretraining: tuple[str, ...] = ()
    """Names in `PRETRAINERS`, run in this order before supervised training."""
    pretraining_epochs: PositiveInt = 1
    pretraining_rows: PositiveInt = 1_000_000
    """The maximum number of rows."""
    pretraining_rate: float = Field(default=0.002, gt=0, le=1)
    """The SGD learning rate of an SNN's input layer."""
    negatives: int = Field(default=2, ge=1, le=100)
    """Negative samples per field in an SNN's input layer: m in the paper."""
    corruption: float = Field(default=0.3, ge=0, lt=1)
    """The probability of masking an input of a denoising autoencoder."""


class OptimizerConfig(FrozenModel):
    """Learning rates and regularization."""

    learning_rate: float = Field(default=1e-3, gt=0)
    """The AdamW learning rate of the dense parameters."""
    weight_decay: float = Field(default=0.0, ge=0)

    table_rate: float = Field(default=0.05, gt=0)
    """The row-wise Adagrad learning rate of the embedding table."""
    damping: float = Field(default=1e-3, gt=0)
    """Adagrad's initial accumulator value. A larger one slows the updates of rare values."""
    l2: float = Field(default=0.005, ge=0)
    """L2 regularization of an embedding, applied per occurrence."""
    prior: float = Field(default=0.0, ge=0)
    """L2 regularization of an embedding, applied per epoch, so it shrinks rare values most."""

    fm_rate: float = Field(default=0.05, gt=0)
    """The Adagrad learning rate of LR, FM, and the FM that initializes a network."""
    fm_l2: float = Field(default=0.01, ge=0)
    """L2 regularization of an FM's latent vectors, applied per occurrence."""
    fm_prior: float = Field(default=16.0, ge=0)
    """L2 regularization of an FM's latent vectors, applied per epoch."""
    linear_prior: float = Field(default=1.0, ge=0)
    """L2 regularization of the linear weights of LR and FM, applied per epoch."""


class TrainerConfig(FrozenModel):
    """The training loop."""

    epochs: int = Field(default=30, ge=1)
    """The maximum number of epochs."""
    patience: int = Field(default=5, ge=1)
    """Early-stopping rounds: consecutive validations without improvement."""
    batch_size: PositiveInt | None = None
    """None selects a size from the number of training rows."""
    averaging: bool = True
    """Use a moving average of the parameters, which has less variance than their last value."""
    unknown_rate: float = Field(default=0.005, ge=0, lt=1)
    """Feature dropout rate: the fraction of ids replaced by their field's OOV id, to train it."""


class Hyperparameters(TrainerConfig, OptimizerConfig, PretrainingConfig, ArchitectureConfig):
    """All four parts, combined by inheritance so that TOML and manifest keys are flat.

    Precedence, highest first: the user, the search, the model's defaults, these defaults.
    """

    def with_overrides(self, **overrides: Any) -> Self:
        return self.model_copy(update=overrides)

    def scale_learning_rates(self, factor: float) -> Self:
        keys = ("learning_rate", "table_rate", "fm_rate")
        return self.with_overrides(**{key: getattr(self, key) * factor for key in keys})
