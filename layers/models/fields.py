"""Typed reading of a config's fields, with the family's defaults and a notice wherever one is used."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from layers.errors import ConfigError

# Far above any real size, and small enough that no tensor's byte count overflows.
MAX_SIZE = 1 << 24


@dataclass(frozen=True)
class Fields:
    """Every reader takes a field's name and then its other names. Defaults go by the first."""

    values: Mapping[str, Any]
    defaults: Mapping[str, Any] = field(default_factory=dict)
    max_layers: int = MAX_SIZE
    max_experts: int = MAX_SIZE
    path: str = ""
    defaulted: dict[str, Any] = field(default_factory=dict)

    def section(self, name: str, defaults: Mapping[str, Any] | None = None) -> Fields:
        """A nested object, such as `text_config`; empty if absent."""
        values = self.values.get(name) or {}
        if not isinstance(values, Mapping):
            raise self.invalid(name, values, "an object")
        return replace(self, values=values, defaults=defaults or {}, path=f"{self.path}{name}.")

    def text_config(self, defaults: Mapping[str, Any]) -> Fields:
        """The language model's fields in a multimodal config. Tying may be said outside, and then that holds."""
        text = self.section("text_config", defaults)
        if self.has("tie_word_embeddings"):
            return replace(text, values={**text.values, "tie_word_embeddings": self.flag("tie_word_embeddings")})
        return text

    def has(self, *names: str) -> bool:
        return any(self.values.get(name) is not None for name in names)

    def invalid(self, name: str, value: object, wanted: str) -> ConfigError:
        return ConfigError(f"the config's {self.path}{name} is {value!r:.80}, where {wanted} is expected")

    def _find(self, names: tuple[str, ...], nullable: bool = False, notice: bool = True) -> tuple[str, Any]:
        for name in names:
            if self.values.get(name) is not None:
                return name, self.values[name]
        name, default = names[0], self.defaults.get(names[0])
        if nullable and (default is None or any(name in self.values for name in names)):
            return name, None
        if default is None:
            raise ConfigError(f"the config has no {self.path}{name}, and this family has no default for it")
        if notice:
            self.defaulted[self.path + name] = default
        return name, default

    def _number(self, name: str, value: Any) -> float:
        try:
            if not isinstance(value, bool) and math.isfinite(number := float(value)):
                return number
        except (TypeError, ValueError, OverflowError):
            pass
        raise self.invalid(name, value, "a number")

    def _whole(self, name: str, value: Any, least: int, most: int) -> int:
        number = self._number(name, value)
        if not number.is_integer() or not least <= number <= most:
            raise self.invalid(name, value, f"a whole number from {least} to {most}")
        return int(number)

    def size(self, *names: str, least: int = 1, most: int = MAX_SIZE) -> int:
        return self._whole(*self._find(names), least, most)

    def optional_size(self, *names: str, most: int = MAX_SIZE) -> int | None:
        """None for a null or 0, and for a missing field that has no default."""
        name, value = self._find(names, nullable=True)
        return None if value is None else self._whole(name, value, 0, most) or None

    def layer_count(self, *aliases: str) -> int:
        return self.size("num_hidden_layers", *aliases, most=self.max_layers)

    def expert_count(self, *names: str) -> int:
        return self.size(*names, "num_experts", "num_local_experts", "n_routed_experts", most=self.max_experts)

    def number(self, *names: str) -> float:
        """A constant of the forward pass. It moves no byte, so its default needs no notice."""
        return self._number(*self._find(names, notice=False))

    def optional_number(self, *names: str) -> float | None:
        name, value = self._find(names, nullable=True, notice=False)
        return None if value is None else self._number(name, value)

    def flag(self, *names: str) -> bool:
        """False if missing with no default."""
        if not self.has(*names) and names[0] not in self.defaults:
            return False
        name, value = self._find(names)
        if (spelled := str(value).lower()) not in ("true", "false", "1", "0"):
            raise self.invalid(name, value, "true or false")
        return spelled in ("true", "1")

    def text(self, *names: str, choices: tuple[str, ...] = ()) -> str:
        name, value = self._find(names, notice=False)
        if not isinstance(value, str) or (choices and value.lower() not in choices):
            raise self.invalid(name, value, f"one of {', '.join(choices)}" if choices else "text")
        return value.lower() if choices else value

    def items(self, *names: str) -> list[Any]:
        """A list; empty if missing."""
        name, value = self._find(names, nullable=True, notice=False)
        if value is not None and not isinstance(value, list | tuple):
            raise self.invalid(name, value, "a list")
        return list(value or ())

    def sizes(self, *names: str) -> tuple[int, ...]:
        return tuple(self._whole(names[0], value, 0, MAX_SIZE) for value in self.items(*names))

    def numbers(self, *names: str) -> tuple[float, ...]:
        return tuple(self._number(names[0], value) for value in self.items(*names))

    def per_layer(self, name: str, layers: int, choices: tuple[Any, ...]) -> list[Any] | None:
        """A list with one of `choices` for each layer; None if missing. Entries past the last layer are dropped."""
        if not self.has(name):
            return None
        entries = self.items(name)
        if len(entries) < layers:
            raise ConfigError(f"the config's {self.path}{name} has {len(entries)} entries for {layers} layers")
        for entry in entries[:layers]:
            if entry not in choices:
                raise self.invalid(f"{name} entry", entry, f"one of {', '.join(map(str, choices))}")
        return entries[:layers]
