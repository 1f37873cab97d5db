"""`--preset paper`: the hyperparameters that Zhang, Du and Wang (2016) report for each model."""

from typing import Any

from clickodds.errors import InputError

_NETWORK = {"hidden": (200, 300, 100), "activation": "tanh"}
# The paper's "dropout rate" is the keep probability: 0.8 for FNN and 0.99 for SNN.
_SNN = {**_NETWORK, "dropout": 0.01, "negatives": 2}
# The paper trains with plain SGD, so these values for row-wise Adagrad are not from it.
_OPTIMIZER = {"table_rate": 0.5, "damping": 1.0, "prior": 4.0, "l2": 0.0}

# In the order of the paper's Table 1. `factors` is from the authors' code.
PAPER_PRESET: dict[str, dict[str, Any]] = {
    "lr": {},
    "fm": {"factors": 10},
    "fnn": {**_NETWORK, **_OPTIMIZER, "factors": 10, "dropout": 0.2, "pretraining": ("rbm",)},
    "snn-dae": _SNN,
    "snn-rbm": _SNN,
}


def get_paper_preset(model_name: str) -> dict[str, Any]:
    if model_name not in PAPER_PRESET:
        raise InputError(f"the paper has no model {model_name!r}; it has {', '.join(PAPER_PRESET)}")
    return PAPER_PRESET[model_name]
