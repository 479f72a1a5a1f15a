"""`from_config`: the keywords of `sparsify`, from the plain values of a configuration file."""

from __future__ import annotations

import difflib
import inspect
import re
from collections.abc import Collection, Mapping
from os import PathLike
from typing import Any

from paddle import static

from ._utils.arguments import as_keyword, checked_int, parsed_number
from ._utils.warnings import warn
from .patterns import NM, Block, Channels, Unstructured, as_pattern, is_existing
from .schedules import SRSTE, Gradual, RigL, Schedule

BLOCK = "Sparsity"
_KEYS = ("pattern", "include", "exclude", "force", "method", "example", "schedule")
_PATTERNS, _SCHEDULES = (NM, Unstructured, Block, Channels), (Gradual, SRSTE, RigL)
_TYPE_KEYS = ("type", "name")  # PaddleDetection's word, and PaddleClas's
_STEP_KEYS = ("begin", "end", "until", "every")


def from_config(mapping: Mapping[str, Any], *, steps: int | None = None) -> dict[str, Any]:
    """Return the keywords of `sparsify` that a `Sparsity:` block describes.

    Args:
        mapping: The block, or a whole configuration that holds it under `"Sparsity"`. Its keys are
            `pattern`, `include`, `exclude`, `force`, `method`, `example` and `schedule`. A pattern
            or schedule may be a mapping of its `type` and its arguments. `example` may be the
            shape of a float32 input.
        steps: The number of optimizer updates in the whole run. With it, a schedule's `begin`,
            `end`, `until` and `every` may be shares of the run, such as `"60%"` or `0.6`.

    Raises:
        TypeError: For a value of the wrong kind.
        ValueError: For an unknown or missing key, a bad value, a share without `steps`, or a
            schedule that ends after the run.

    Example:
        >>> schedule = {"type": "Gradual", "begin": 0, "end": "60%", "every": 100}
        >>> keywords = from_config({"pattern": 0.8, "schedule": schedule}, steps=5000)
        >>> sparsify(model, optimizer=optimizer, **keywords)
    """
    if steps is not None and (steps := checked_int(steps, "steps")) < 1:
        raise ValueError(f"steps counts the run's updates and must be at least 1, got {steps}")
    keywords = _keywords(mapping)
    if "schedule" in keywords:
        keywords["schedule"] = _schedule(keywords["schedule"], steps)
    return keywords


def final_keywords(mapping: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keywords without the schedule, of which only the type and keys are checked."""
    keywords = _keywords(mapping)
    if isinstance(schedule := keywords.pop("schedule", None), Mapping):
        _type_and_keywords(schedule, _SCHEDULES, "schedule")
    return keywords


def _keywords(mapping: object) -> dict[str, Any]:
    if not isinstance(mapping, Mapping):
        hint = "; read a YAML file with yaml.safe_load" * isinstance(mapping, (str, PathLike))
        raise TypeError(
            f'{BLOCK} must be a mapping, such as {{"pattern": "2:4"}}, got {mapping!r}{hint}'
        )
    if BLOCK in mapping:
        return _keywords(mapping[BLOCK])
    keywords = _checked_keys(mapping, _KEYS, BLOCK)
    if "pattern" in keywords:
        keywords["pattern"] = _pattern(keywords["pattern"], "pattern")
    shape = keywords.get("example")
    if isinstance(shape, (list, tuple)) and all(isinstance(size, (int, str)) for size in shape):
        keywords["example"] = static.InputSpec(
            [checked_int(size, "each size of example") for size in shape]
        )
    return keywords


def _pattern(value: object, where: str) -> Any:
    """Return one pattern, or at the top level a mapping from selectors to patterns."""
    if not isinstance(value, Mapping):
        return None if _is_empty(value) else value if is_existing(value) else as_pattern(value)
    arguments = {name for cls in _PATTERNS for name in inspect.signature(cls).parameters}
    is_one = not {*_TYPE_KEYS, *arguments}.isdisjoint(map(as_keyword, value))
    if is_one or where != "pattern":
        cls, keywords = _type_and_keywords(value, _PATTERNS, where)
        if isinstance(shape := keywords.get("shape"), str):  # as "1x4"
            keywords["shape"] = re.split("[x\u00d7,]", str(as_keyword(shape)).strip("()[]"))
        return cls(**keywords)
    return {key: _pattern(own, f'the pattern for "{key}"') for key, own in value.items()}


def _schedule(value: object, steps: int | None) -> Schedule:
    if isinstance(value, Mapping):
        cls, keywords = _type_and_keywords(value, _SCHEDULES, "schedule")
        value = cls(**keywords | _updates_for_shares(keywords, steps))
    if not isinstance(value, Schedule):
        raise TypeError(
            f"schedule must be a mapping with a type and its arguments, such as "
            f'{{"type": "SRSTE", "until": "80%"}}, got {value!r}'
        )
    if steps is not None and value.last_step > steps:
        raise ValueError(
            f"{value!r} ends after the run, which has {steps} updates, so the model would stay "
            'short of its target; end it sooner, or give a share of the run such as "60%"'
        )
    if isinstance(value, Gradual) and value.every >= value.end - value.begin > 1:
        warn(f'{value!r} prunes all at once, at its end; give a smaller every, such as "2%"')
    return value


def _updates_for_shares(keywords: Mapping[str, Any], steps: int | None) -> dict[str, int]:
    """Return the number of updates for each of a schedule's steps that is a share of the run."""
    given = {key: keywords[key] for key in _STEP_KEYS if key in keywords}
    shares = {key: share for key in given if (share := _share(given[key])) is not None}
    for key in given.keys() & {"end", "until"} - shares.keys():
        if parsed_number(given[key]) == 1 and (shares or "." in str(given[key])):
            raise ValueError(f'{key}: {given[key]} could be one update or the run; write "100%"')
    updates = {}
    for key, share in shares.items():
        if steps is None:
            raise ValueError(f"{key}: {given[key]} is a share of the run, which needs steps=")
        if not 0 <= share <= 1:
            raise ValueError(f"{key} must be between 0% and 100% of the run, got {given[key]}")
        updates[key] = max(round(share * steps), int(key != "begin"))
    return updates


def _share(value: object) -> float | None:
    """Return a percentage or a fraction as a number, and None for anything else."""
    number = parsed_number(value)
    is_share = number is not None and (0 < number < 1 or str(as_keyword(value)).endswith("%"))
    return number if is_share else None


def _type_and_keywords(
    mapping: Mapping[Any, Any], classes: Collection[type], where: str
) -> tuple[type, dict[str, Any]]:
    """Return the class that a mapping names, and the rest of the mapping as its arguments."""
    by_name = {cls.__name__: cls for cls in classes}
    keys = [key for key in mapping if as_keyword(key) in _TYPE_KEYS]
    if len(keys) != 1:
        raise ValueError(f'{where} needs one "type", out of {", ".join(by_name)}')
    cls = by_name[_known(mapping[keys[0]], by_name, f"{where} has no type")]
    parameters = inspect.signature(cls).parameters
    rest = {key: value for key, value in mapping.items() if key != keys[0]}
    keywords = _checked_keys(rest, parameters, cls.__name__)
    needed = [name for name, own in parameters.items() if own.default is own.empty]
    if missing := [name for name in needed if name not in keywords]:
        raise ValueError(f"{cls.__name__} needs a value for {' and '.join(missing)}")
    return cls, keywords


def _checked_keys(mapping: Mapping[Any, Any], known: Collection[str], owner: str) -> dict[str, Any]:
    """Return a mapping under the known spelling of its keys, without those that are left empty."""
    checked = {_known(key, known, f"{owner} has no key"): value for key, value in mapping.items()}
    if len(checked) < len(mapping):
        raise ValueError(f"{owner} has one key twice, in different spellings: {list(mapping)}")
    return {key: value for key, value in checked.items() if not _is_empty(value)}


def _is_empty(value: object) -> bool:
    """Whether a value is None, which the toolkits' command lines also pass on as text."""
    return value is None or (isinstance(value, str) and as_keyword(value) in ("none", "null"))


def _known(word: object, known: Collection[str], problem: str) -> str:
    """Return the known name that `word` is in any letter case, or raise with the closest one."""
    by_keyword, keyword = {name.lower(): name for name in known}, str(as_keyword(word))
    if keyword in by_keyword:
        return by_keyword[keyword]
    close = difflib.get_close_matches(keyword, by_keyword, n=1)
    advice = f'did you mean "{by_keyword[close[0]]}"?' if close else f"it has {', '.join(known)}"
    raise ValueError(f'{problem} "{word}"; {advice}')
