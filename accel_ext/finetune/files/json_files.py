"""Change a few keys of a JSON file, and leave the others as their writer spelled them."""

import json
from pathlib import Path
from typing import Any

Json = dict[str, Any]


def as_bytes(content: Json) -> bytes:
    return (json.dumps(content, indent=2, ensure_ascii=False) + "\n").encode()


def edit(path: Path, changes: Json, only_if_present: bool = False) -> None:
    content = json.loads(path.read_bytes()) if path.exists() else {}
    changes = {key: value for key, value in changes.items() if key in content or not only_if_present}
    if content | changes != content:
        path.write_bytes(as_bytes(content | changes))


def with_changes(original: bytes, before: Json, after: Json) -> bytes:
    """Return the file with our changes.

    `before` is what a library made of the `original` file, and `after` is that with our changes.
    """

    def changed(content: Json, before: Json, after: Json) -> Json:
        content = {key: value for key, value in content.items() if key in after or key not in before}
        for key, value in after.items():
            if isinstance(value, dict) and all(isinstance(side.get(key), dict) for side in (content, before)):
                content[key] = changed(content[key], before[key], value)
            elif value != before.get(key):
                # Before version 4.56, transformers had another name for it.
                spellings: list[str] = [name for name in ("dtype", "torch_dtype") if key == "dtype" and name in content]
                content |= dict.fromkeys(spellings or [key], value)
        return content

    return original if before == after else as_bytes(changed(json.loads(original), before, after))


def flattened(content: Json, prefix: str = "") -> Json:
    """Nested keys as dotted ones."""
    flat: Json = {}
    for key, value in content.items():
        flat |= flattened(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat
