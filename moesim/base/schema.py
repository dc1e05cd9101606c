"""The base of every input record: immutable, strict about keys, lenient about how people spell them."""

import reprlib
from collections.abc import Mapping
from typing import Annotated, Any, Self, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from moesim.base.errors import InputError, suggest_name

MAX_COUNT = 2**32


def _number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"{str(value).lower()} is not a number; give a number")
    if isinstance(value, str) and "e" in value.lower():  # YAML reads 1e3 as text
        try:
            return float(value)
        except ValueError:
            return value
    return value


def _bounded(count: int) -> int:
    """Not a `le` constraint, which would replace a field's own tighter one."""
    if count > MAX_COUNT:
        raise ValueError(f"it is over the limit of {MAX_COUNT:,}. Check the number.")
    return count


def _word(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


Numeric = BeforeValidator(_number)
AnyCase = BeforeValidator(_word)
Count = Annotated[int, Field(gt=0), Numeric, AfterValidator(_bounded)]
CountOrZero = Annotated[int, Field(ge=0), Numeric, AfterValidator(_bounded)]
Positive = Annotated[float, Field(ge=1e-6, le=1e18), Numeric]
NonNegative = Annotated[float, Field(ge=0, le=1e18), Numeric]


def field_name(key: object) -> str:
    return str(key).strip().lower().replace("-", "_").replace(" ", "_")


def tidy_keys(data: Mapping[Any, Any]) -> dict[str, Any]:
    """`data` with its keys spelled as fields are."""
    tidy: dict[str, Any] = {}
    for key, value in data.items():
        if field_name(key) in tidy:
            raise InputError(f"the key {field_name(key)} is given twice. Keep one.")
        tidy[field_name(key)] = value
    return tidy


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, data: Any) -> Any:
        if not isinstance(data, Mapping):
            return data
        tidy = tidy_keys(data)
        for key in tidy.keys() - cls.model_fields.keys():
            raise InputError(f"unknown key {key!r}. {suggest_name(key, cls.model_fields)}")
        return {key: value for key, value in tidy.items() if value is not None}

    def given(self) -> dict[str, Any]:
        """The fields that differ from their defaults, as plain data."""
        return self.model_dump(mode="json", exclude_defaults=True)

    def changes_from(self, base: BaseModel) -> dict[str, Any]:
        """The fields that differ from those of `base`, as plain data."""
        inherited = base.model_dump(mode="json")
        return {name: value for name, value in self.model_dump(mode="json").items() if value != inherited[name]}

    def replace(self, **changes: Any) -> Self:
        """A checked copy with some fields changed."""
        return parse(type(self), {**self.__dict__, **changes}, type(self).__name__.lower())


RecordT = TypeVar("RecordT", bound=BaseModel)


def parse(kind: type[RecordT], data: Any, where: str = "") -> RecordT:
    """Check `data` against `kind`. Errors name the field as `where.field`."""
    try:
        return kind.model_validate(data)
    except ValidationError as error:
        raise InputError("\n".join(_explain(problem, where) for problem in error.errors()[:5])) from None


def _explain(problem: Mapping[str, Any], where: str) -> str:
    field = ".".join(str(part) for part in (where, *problem["loc"]) if part != "") or "the file"
    found = reprlib.repr(problem["input"])
    match problem["type"]:
        case "missing":
            return f"{field} is required. Add it."
        case "value_error":
            return f"{field}: {problem['ctx']['error']}"
        case "literal_error":
            names = problem["ctx"]["expected"].replace(" or ", ", ").replace("'", "").split(", ")
            return f"{field}: {found} is not known. {suggest_name(problem['input'], names)}"
        case "int_parsing" | "float_parsing" | "int_type" | "float_type":
            return f"{field} is {found}, which is not a number. Write it out in digits, as in 4096 or 1.5e12."
        case "model_type" | "dict_type":
            return f"{field} is {found}, but should be a set of `key: value` lines."
    return f"{field} is {found}, but {problem['msg'].removeprefix('Input ').removeprefix('Value ')}."
