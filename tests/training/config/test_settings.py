"""Loading settings from options, presets and TOML files."""

import pytest

from clickodds.errors import InputError
from clickodds_training.config.hyperparameters import Hyperparameters
from clickodds_training.config.settings import Settings


def test_options_override_toml_file_with_bom_and_crlf(tmp_path):
    path = tmp_path / "train.toml"
    lines = ['label = "bought"', "negative-rate = 0.5", "hidden = [64, 32]", "epochs = 3"]
    path.write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    settings = Settings.load(path, epochs=7, label=None)
    assert (settings.label, settings.negative_rate) == ("bought", 0.5)
    assert settings.get_hyperparameter_overrides() == {"epochs": 7, "hidden": (64, 32)}


def test_invalid_toml_error_names_file_and_line(tmp_path):
    path = tmp_path / "train.toml"
    path.write_text("epochs: 3")
    with pytest.raises(InputError, match=r"train\.toml is not TOML.*line 1"):
        Settings.load(path)


def test_explicit_settings_override_paper_preset():
    fnn = Settings.load(preset="paper", dropout=0.4).get_hyperparameter_overrides()
    assert (fnn["hidden"], fnn["pretraining"], fnn["dropout"]) == ((200, 300, 100), ("rbm",), 0.4)
    snn = Settings.load(preset="paper", model="snn-dae").get_hyperparameter_overrides()
    assert (snn["activation"], snn["negatives"], snn["dropout"]) == ("tanh", 2, 0.01)
    with pytest.raises(InputError, match="the paper has no model 'auto'"):
        Settings.load(preset="paper", model="auto")


def test_hyperparameter_parts_have_disjoint_keys():
    keys = [key for part in Hyperparameters.__bases__ for key in part.model_fields]
    assert sorted(keys) == sorted(Hyperparameters().model_dump())
