"""The prior on the position effects, and their conversion to offsets from the reference."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from clickodds.arrays import Float64Array
from clickodds.artifacts.position_effects import PositionEffects
from clickodds.errors import InputError
from clickodds.features.encoder import Encoder
from clickodds.schema.fields import Field, Schema
from clickodds_training.preprocessing.planning.position import parse_position_numbers
from clickodds_training.statistics.additive_model import AdditiveModel

_UNORDERED_PRECISION = 0.25
# A position is the default reference only with this fraction of the most frequent one's rows.
_MIN_REFERENCE_FRACTION = 0.02
_MIN_STAGE_Z_SCORE = 3.0


def build_position_precision(field: Field | None) -> Float64Array:
    """Return the prior precision of the effects of each position, an unseen and a missing one.

    Numbered positions follow a random walk in log rank, so a rare one resembles its neighbors.
    """
    if field is None:
        return np.zeros((1, 1))
    count = len(field.positions)
    precision = np.eye(count + 2) - 1 / (count + 2)
    if parse_position_numbers(field.positions) is None:
        return _UNORDERED_PRECISION * precision
    differences = np.diff(np.eye(count, count + 2), axis=0)
    variances = np.diff(np.log(np.arange(1, count + 1)))
    random_walk: Float64Array = differences.T @ (differences / variances[:, None])
    return random_walk + _UNORDERED_PRECISION / count * precision


def _find_reference_index(field: Field, reference: str | None, primary: AdditiveModel) -> int:
    """By default, the lowest number or, among names, the position with the highest effect."""
    count = len(field.positions)
    if reference is not None:
        encoder = Encoder(Schema(fields=(field,)))
        row = encoder.hash_batch(encoder.read_table(pa.table({field.column: [reference]})))
        if not (index := row.view(np.float64)[0, 1]) < count:
            raise InputError(
                f"reference_position cannot be {reference!r}; {field.column!r} has the values "
                f"{', '.join(field.positions[:20])}"
            )
        return int(index)
    information = primary.position_information[:count]
    is_common = information >= _MIN_REFERENCE_FRACTION * information.max()
    if parse_position_numbers(field.positions) is not None:
        return int(is_common.argmax())
    return int(np.where(is_common, primary.position_effects[:count], -np.inf).argmax())


def fit_position_effects(
    field: Field, reference: str | None, models: Sequence[AdditiveModel], funnel: bool
) -> PositionEffects:
    """`models` has one model for each target, and is refitted."""
    index = _find_reference_index(field, reference, models[0])
    for model in models:
        model.fit_examination(index)
    effects = np.column_stack([model.position_effects for model in models])
    effects -= effects[index]
    for target in range(1, len(models)) if funnel else ():
        # Position rarely matters after the click, and a later stage has few rows to estimate it.
        information = models[target].position_information
        deviations = effects[:, target] - np.average(effects[:, target], weights=information)
        degrees = np.count_nonzero(information) - 1
        if information @ deviations**2 < degrees + _MIN_STAGE_Z_SCORE * np.sqrt(2 * degrees):
            effects[:, target] = 0
    effects[-2:] = effects[effects[:-2, 0].argmin()], np.zeros(len(models))
    log_factors = effects * [model.examination for model in models]
    return PositionEffects(
        reference=field.positions[index],
        offsets=(effects - log_factors).tolist(),
        factors=np.exp(log_factors).tolist(),
    )


def build_training_tables(
    effects: PositionEffects | None, models: Sequence[AdditiveModel]
) -> tuple[Float64Array, Float64Array]:
    """Return the offsets and factors of the log's rows.

    A request without a position is at the reference, but a logged row without one was shown
    somewhere, so those rows have an effect of their own.
    """
    if effects is None:
        return np.zeros((1, len(models))), np.ones((1, len(models)))
    offsets, factors = np.array(effects.offsets), np.array(effects.factors)
    for target, model in enumerate(models):
        levels = model.position_effects - offsets[:, target] - np.log(factors[:, target])
        effect = levels[-1] - np.average(
            levels[:-1], weights=model.position_information[:-1] + 1e-9
        )
        offsets[-1, target] = (1 - model.examination) * effect
        factors[-1, target] = np.exp(model.examination * effect)
    return offsets, factors
