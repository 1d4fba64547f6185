"""A shell command that runs before a deployment starts."""

from typing import Annotated, Any, Literal

from pydantic import Field, GetJsonSchemaHandler, model_validator

from launcher.config.values import Amount, AnyCase, ShellText, Table


class Hook(Table):
    command: ShellText = Field(description="Shell text, run with sh -c")
    on_failure: Annotated[Literal["abort", "continue"], AnyCase] = Field(
        default="abort", description="Whether a failure stops the launch"
    )
    on: Annotated[Literal["all", "head", "workers", "local"], AnyCase] = Field(
        default="all", description="Where it runs"
    )
    timeout: Amount | None = Field(default=None, description="Seconds that it may take")

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, value: Any) -> Any:
        return {"command": value} if isinstance(value, str) else value


class _OrText:
    """Tells the JSON Schema that a string is enough."""

    def __get_pydantic_json_schema__(self, schema: Any, handler: GetJsonSchemaHandler) -> Any:
        return {"anyOf": [{"type": "string"}, handler(schema)]}


Hooks = tuple[Annotated[Hook, _OrText()], ...]
