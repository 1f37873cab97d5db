"""The base class of stored and configured pydantic models."""

import pydantic


class FrozenModel(pydantic.BaseModel):
    """An immutable model that rejects unknown keys and non-finite numbers."""

    model_config = pydantic.ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)
