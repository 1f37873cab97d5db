"""The models that `--model` accepts. To add one, list its class in `MODEL_CLASSES`."""

from clickodds.errors import InputError
from clickodds.schema.fields import Schema
from clickodds_training.config.hyperparameters import ArchitectureConfig
from clickodds_training.models.attention import Attention, MeanAttention
from clickodds_training.models.base import Model
from clickodds_training.models.dcnv2 import DCNv2
from clickodds_training.models.deepfm import DeepFM
from clickodds_training.models.finalmlp import FinalMLP
from clickodds_training.models.fm import FactorizationMachine
from clickodds_training.models.fnn import FNN
from clickodds_training.models.lr import LogisticRegression
from clickodds_training.models.multi_target import MultiTargetNetwork
from clickodds_training.models.pnn import PNN
from clickodds_training.models.snn import SNNWithDAE, SNNWithRBM
from clickodds_training.models.statistics import StatisticsNetwork
from clickodds_training.models.user_item import AllFieldsMLP, MatrixFactorization, UserItemMLP

MODEL_CLASSES: dict[str, type[Model]] = {
    model_class.name: model_class
    for model_class in (
        LogisticRegression,
        FactorizationMachine,
        FNN,
        SNNWithRBM,
        SNNWithDAE,
        DeepFM,
        PNN,
        DCNv2,
        FinalMLP,
        StatisticsNetwork,
        MatrixFactorization,
        UserItemMLP,
        AllFieldsMLP,
        MeanAttention,
        Attention,
    )
}
# Trained by a compiled CPU kernel instead of autograd.
SHALLOW_MODELS = (LogisticRegression.name, FactorizationMachine.name)


def get_model_class(name: str) -> type[Model]:
    if name not in MODEL_CLASSES:
        choices = ", ".join(["auto", *sorted(MODEL_CLASSES)])
        raise InputError(f"there is no model {name!r}; choose from {choices}")
    return MODEL_CLASSES[name]


def create_model(schema: Schema, config: ArchitectureConfig, target_count: int = 1) -> Model:
    model_class = get_model_class(config.model)
    if model_class is StatisticsNetwork and target_count > 1:
        model_class = MultiTargetNetwork
    if model_class.predicts_all_targets:
        return model_class(schema, config, target_count)
    return model_class(schema, config)
