"""What every table of `forgeway.toml` has in common."""

from pydantic import BaseModel, ConfigDict

FUNCTION_NAME = r"\w+(\.\w+)*:\w+"
"""How a setting names a function of the user's: `module:function`."""


class Section(BaseModel):
    """Unknown keys are refused. Each field's docstring is its entry in the settings reference."""

    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True, allow_inf_nan=False)
