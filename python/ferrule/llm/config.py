"""A checkpoint's JSON files, with errors that name the file and the key."""

import json
import math
from collections.abc import Collection
from pathlib import Path
from typing import Any

from ferrule.llm.errors import ModelError


def read_file(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from error


class Config:
    """A JSON object. A key whose value is null counts as absent."""

    def __init__(self, values: dict[str, Any], source: str) -> None:
        self.values = {key: value for key, value in values.items() if value is not None}
        self.source = source

    @classmethod
    def read(cls, path: Path, *, optional: bool = False) -> "Config":
        # A link that leads nowhere is a damaged file, not an absent one.
        if optional and not path.exists() and not path.is_symlink():
            return cls({}, str(path))
        content = read_file(path)
        try:
            values = json.loads(content)
        except (ValueError, RecursionError) as error:
            raise ModelError(f"{path} is cut off or is not JSON: {error}") from error
        if not isinstance(values, dict):
            raise ModelError(f"{path} must hold a JSON object")
        return cls(values, str(path))

    def invalid(self, key: str, wanted: str) -> ModelError:
        found = json.dumps(self.values[key])[:80] if key in self.values else "missing"
        return ModelError(f"{self.source}: {key} is {found}, but must be {wanted}")

    def integer(self, key: str, default: int | None = None) -> int:
        value = self.values.get(key, default)
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if type(value) is not int or value <= 0:
            raise self.invalid(key, "a positive integer")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value: Any = self.values.get(key, default)
        if type(value) not in (int, float) or not 0 < value < math.inf:
            raise self.invalid(key, "a positive number")
        return float(value)

    def flag(self, key: str, default: bool) -> bool:
        value = self.values.get(key, default)
        if value not in (True, False):
            raise self.invalid(key, "true or false")
        return bool(value)

    def choice(self, key: str, choices: Collection[str], default: str | None = None) -> str:
        value = self.values.get(key, default)
        if not isinstance(value, str) or value not in choices:
            raise self.invalid(key, f"one that ferrule supports: {', '.join(choices)}")
        return value

    def section(self, key: str) -> "Config":
        value = self.values.get(key, {})
        if not isinstance(value, dict):
            raise self.invalid(key, "an object")
        return Config(value, f"{self.source}, in {key}")

    def token_ids(self, key: str) -> list[int]:
        """One id, several or none."""
        value = self.values.get(key, [])
        ids = value if isinstance(value, list) else [value]
        if any(type(item) is not int for item in ids):
            raise self.invalid(key, "a token id or a list of them")
        return ids

    def refuse(self, key: str, feature: str, *, unless: object = False) -> None:
        """For an option that changes the result, and so may not be ignored."""
        if self.values.get(key, unless) != unless:
            raise ModelError(
                f"{self.source}: {key} asks for {feature}, which ferrule does not support"
            )
