"""`Section`, the base class of every part of the config, and the field types that sections share."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, GetCoreSchemaHandler, model_validator
from pydantic_core import core_schema

from egopipe.base.errors import suggest

_limited = ContextVar("limited", default=True)


class UnknownKey(ValueError):
    """A validation error that carries the unknown key, so that the message can give its full path."""

    def __init__(self, key: str, hint: str) -> None:
        super().__init__(f"there is no such setting. {hint}")
        self.key = key


class Section(BaseModel):
    """Immutable settings that refuse unknown keys. A field's docstring is its entry in the reference."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
        defer_build=True,
    )

    NEUTRAL: ClassVar[frozenset[str]] = frozenset()
    """Keys that do not change the result, and so are in no fingerprint."""
    UNHASHED_AT_DEFAULT: ClassVar[frozenset[str]] = frozenset()
    """Keys that enter a fingerprint only once they leave their default. List every new key here, with a
    default that keeps the old behaviour, and existing results stay current."""

    def for_recipe(self, include: set[str] | None = None) -> dict[str, Any]:
        """Return the settings that a fingerprint covers, as plain data, or only those in `include`."""
        return self.model_dump(mode="json", include=include, exclude=self._unhashed())

    def _unhashed(self) -> dict[str, Any]:
        """Return the keys to leave out of a fingerprint, at any depth, as pydantic's `exclude`."""
        excluded: dict[str, Any] = {}
        for key, field in type(self).model_fields.items():
            value = getattr(self, key)
            is_default = key in self.UNHASHED_AT_DEFAULT and value == field.get_default(
                call_default_factory=True
            )
            if key in self.NEUTRAL or is_default:
                excluded[key] = True
            elif isinstance(value, Section):
                excluded[key] = value._unhashed()
            elif isinstance(value, dict | tuple):
                entries = value.items() if isinstance(value, dict) else enumerate(value)
                excluded[key] = {at: each._unhashed() for at, each in entries if isinstance(each, Section)}
        return {key: what for key, what in excluded.items() if what}

    @model_validator(mode="before")
    @classmethod
    def _known_keys_only(cls, given: Any) -> Any:
        if given is None:  # a heading with everything under it commented out
            return {}
        for key in given if isinstance(given, dict) else ():
            if key not in cls.model_fields:
                raise UnknownKey(key, cls._hint_for(key))
        return given

    @classmethod
    def dotted_name(cls, key: str) -> str | None:
        """Return the dotted name of a key in this section or directly below it, or None if there is none."""
        if key in cls.model_fields:
            return key
        for name, field in cls.model_fields.items():
            if key in getattr(field.annotation, "model_fields", ()):
                return f"{name}.{key}"
        return None

    @classmethod
    def _hint_for(cls, key: str) -> str:
        place = cls.dotted_name(key)
        return f"Did you mean {place!r}?" if place else suggest(key, cls.model_fields)


class AfterTraining(Section):
    """A section of a run that does not affect the trained model, such as `evaluate`.

    Model files leave it out, and the arms of an A/B test must share it.
    """


def _not_a_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("it should be a number, not true or false")
    return value


@dataclass(frozen=True)
class Limit:
    """An upper bound on a key, like pydantic's `le`, but one that `without_limits` lifts."""

    le: int

    def __get_pydantic_core_schema__(
        self, source: Any, handler: GetCoreSchemaHandler
    ) -> core_schema.CoreSchema:
        return core_schema.no_info_after_validator_function(self._check, handler(source))

    def _check(self, value: int | None) -> int | None:
        if _limited.get() and value is not None and value > self.le:
            raise ValueError(f"it should be less than or equal to {self.le}, not {value}")
        return value


@contextmanager
def without_limits() -> Iterator[None]:
    """Lift every `Limit`, to read stored settings that predate the limits."""
    token = _limited.set(False)
    try:
        yield
    finally:
        _limited.reset(token)


def as_list(value: Any) -> Any:
    """Wrap a single name or number in a list, so that a config may leave out the brackets."""
    return [value] if isinstance(value, str | int) else value


Integer = Annotated[int, Field(lt=2**64), BeforeValidator(_not_a_boolean)]
Number = Annotated[float, BeforeValidator(_not_a_boolean)]
Count = Annotated[Integer, Field(ge=1)]
Positive = Annotated[Number, Field(gt=0)]
NotNegative = Annotated[Number, Field(ge=0)]
Share = Annotated[Number, Field(ge=0, lt=1)]
Names = Annotated[tuple[str, ...], BeforeValidator(as_list)]
