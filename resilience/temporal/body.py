"""What a `@resilient` function asks for through its parameters: a `db`, and the keys of resources."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

from resilience._internal.annotations import resolve, signature_of
from resilience.attempts.config import RetryConfig
from resilience.attempts.resources import Use
from resilience.attempts.templates import NamedArguments, check_for_parameters
from resilience.errors import InvalidInput, SettingsError, SetupError
from resilience.postgres import adapters
from resilience.postgres.adapters import Transaction


class Body:
    """The user's function, and the transaction that it asks for."""

    def __init__(
        self, function: Callable[..., Any], *, is_async: bool, atomic: bool | str, isolation: object
    ) -> None:
        self.function, self.is_async, self.atomic = function, is_async, atomic
        self.signature = inspect.Signature()
        with suppress(ValueError, TypeError):  # some builtins have none
            self.signature = signature_of(function)
        self.names_db = "db" in self.signature.parameters
        try:
            has_transaction = bool(atomic) or self.names_db
            self.isolation = adapters.checked_isolation(isolation, has_transaction=has_transaction)
            if atomic:
                adapters.for_django(atomic).check(is_async=is_async)
        except ValueError as error:
            raise self.refusal(error) from None

    @cached_property
    def takes(self) -> Transaction | None:
        """What its `db` asks for. A parameter that is merely named so is an ordinary argument."""
        if self.names_db:
            with suppress(NameError, TypeError, AttributeError):
                annotation = resolve(self.signature.parameters["db"].annotation, self.function)
                return adapters.for_class(annotation)
        return None

    @cached_property
    def transaction(self) -> Transaction | None:
        if self.atomic and self.takes:
            raise self.refusal("it can take `db` or be atomic, but not both")
        if asked := adapters.for_django(self.atomic) if self.atomic else self.takes:
            return replace(asked, isolation=self.isolation)
        if self.isolation:
            raise self.refusal(f"isolation needs `db` to be annotated with {adapters.KNOWN}")
        return None

    @cached_property
    def position(self) -> int | None:
        """Of `db` among the positional parameters."""
        parameter = self.signature.parameters["db"]
        is_named = parameter.kind is parameter.KEYWORD_ONLY
        return None if is_named else list(self.signature.parameters).index("db")

    def call(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        db: object,
    ) -> Any:
        """Call `function` with an activity's arguments, and `db` in its place among them."""
        if not self.takes:
            return function(*args, **kwargs)
        if (at := self.position) is None or at > len(args):
            return function(*args, **kwargs, db=db)
        return function(*args[:at], db, *args[at:], **kwargs)

    def check_uses(self, config: RetryConfig) -> None:
        annotations = dict.fromkeys(self.signature.parameters, Any)
        for name, parameter in self.signature.parameters.items():
            with suppress(NameError, TypeError, AttributeError):
                annotations[name] = resolve(parameter.annotation, self.function)
        try:
            for _, template in config.templates("*"):
                if template:
                    check_for_parameters(template, annotations)
        except SettingsError:
            raise
        except ValueError as error:
            raise config.refusal(error) from None

    def named(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], *, has_db: bool
    ) -> dict[str, Any]:
        """One call's arguments by their names, or none if they don't fit the parameters."""
        bind = self.signature.bind
        try:
            bound = bind(*args, **kwargs) if has_db else self.call(bind, args, kwargs, None)
        except TypeError:
            return {}
        bound.apply_defaults()
        return {k: v for k, v in bound.arguments.items() if has_db or k != "db" or not self.takes}

    def uses(
        self, config: RetryConfig, args: tuple[Any, ...], kwargs: dict[str, Any], *, has_db: bool
    ) -> list[Use]:
        """The resources of one call. With no `has_db`, its arguments leave `db` out."""
        templates, values = config.templates("*"), NamedArguments()
        if any(template for _, template in templates):
            values.update(self.named(args, kwargs, has_db=has_db))
        try:
            return [(name, key.render(values) if key else "") for name, key in templates]
        except InvalidInput as error:
            raise InvalidInput(f"{config.name}: {error}") from None

    def refusal(self, problem: object) -> SetupError:
        name = getattr(self.function, "__qualname__", type(self.function).__name__)
        return SetupError(f"the decorator on {name}: {problem}")
