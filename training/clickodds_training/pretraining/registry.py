"""The methods that the `pretraining` setting accepts. To add one, list it in `PRETRAINERS`."""

from collections.abc import Callable

from clickodds.errors import InputError
from clickodds_training.data.training_data import TrainingData
from clickodds_training.models.state import ModelState
from clickodds_training.pretraining.dae import pretrain_dae
from clickodds_training.pretraining.rbm import pretrain_rbm
from clickodds_training.progress import ProgressReporter

# Takes (state, data, seed, progress), and updates `state` in place.
Pretrainer = Callable[[ModelState, TrainingData, int, ProgressReporter], None]

PRETRAINERS: dict[str, Pretrainer] = {"dae": pretrain_dae, "rbm": pretrain_rbm}


def get_pretrainer(name: str) -> Pretrainer:
    if name not in PRETRAINERS:
        raise InputError(f"there is no pre-training {name!r}; choose from {', '.join(PRETRAINERS)}")
    return PRETRAINERS[name]
