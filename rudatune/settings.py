"""Settings, and their order: a call's, then `configure`, the environment and the tuner's own."""

from __future__ import annotations

import functools
import math
import numbers
import os
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypedDict, Unpack, get_args

import attrs

from rudatune.cores import default_thread_count

if TYPE_CHECKING:
    from importlib.resources.abc import Traversable

ModeName = Literal["tune", "frozen", "strict", "off", "predict", "adaptive"]
Preset = Literal["fast", "default", "thorough"]
ShippedFile: TypeAlias = "str | os.PathLike[str] | Traversable"

MAX_PARALLELISM = 4096
_REDIS_SCHEMES = ("redis://", "rediss://")


class TunerSettings(TypedDict, total=False):
    """All settings but `shipped`, which a tuner takes as an argument of its own."""

    mode: ModeName
    verify: bool
    preset: Preset
    budget: float | None
    max_trials: int | None
    shortlist: int | None
    overhead: float
    seed: int
    cold_cache: bool | None
    workers: int | None
    threads: int | None
    isolate: bool | float
    cache_dir: str | os.PathLike[str] | None
    store: str | None
    record: str | os.PathLike[str] | None


class SettingsArguments(TunerSettings, total=False):
    """The settings as keyword arguments."""

    shipped: ShippedFile | Sequence[ShippedFile] | None


@attrs.frozen(kw_only=True)
class Settings:
    """The settings in force for one call. `None` leaves the choice to the device or the machine."""

    mode: ModeName = "tune"
    verify: bool = True
    preset: Preset = "default"
    budget: float | None = None
    max_trials: int | None = 100
    shortlist: int | None = None
    overhead: float = 0.1
    seed: int = 0
    cold_cache: bool | None = None
    workers: int | None = None
    threads: int | None = None
    isolate: bool | float = False  # a number is the time limit in seconds
    cache_dir: Path | None = None
    store: str | None = attrs.field(default=None, repr=False)  # a URL may hold a password
    record: Path | None = None
    shipped: tuple[Traversable, ...] | None = None

    @functools.cached_property
    def cache_folder(self) -> Path:
        if self.cache_dir is not None:
            return self.cache_dir
        import platformdirs

        return platformdirs.user_cache_path("rudatune", appauthor=False)

    @property
    def uses_store(self) -> bool:
        return self.mode != "off"

    @property
    def thread_count(self) -> int:
        return self.threads or default_thread_count()


@attrs.frozen
class _Rule:
    choices: str
    convert: Callable[[Any], Any]  # raises ValueError or TypeError
    optional: bool = False


def _one_of(*words: str) -> _Rule:
    def convert(value: Any) -> str:
        return words[words.index(value)]

    return _Rule("one of " + ", ".join(map(repr, words)), convert)


def _whole(least: int, most: float = math.inf) -> Callable[[Any], int]:
    def convert(value: Any) -> int:
        if isinstance(value, bool) or not isinstance(value, numbers.Integral):
            raise TypeError
        if not least <= int(value) <= most:
            raise ValueError
        return int(value)

    return convert


def _seconds(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not float(value) >= 0:
        raise ValueError
    return float(value)


def _share(value: Any) -> float:
    if (share := _seconds(value)) == math.inf:
        raise ValueError
    return share


def _flag(value: Any) -> bool:
    if isinstance(value, float) or value not in (False, True):
        raise ValueError
    return bool(value)


def _flag_or_limit(value: Any) -> bool | float:
    return value if isinstance(value, bool) else _seconds(value) or False


def _path(value: Any) -> Path:
    if not os.fspath(value) or "\0" in os.fspath(value):
        raise ValueError
    return Path(os.path.expanduser(value)).absolute()  # noqa: PTH111 - Path's raises with no home


def shipped_files(given: Any) -> tuple[Traversable, ...]:
    """One file or a list of them, each a path or a package resource. Raises `TypeError`."""
    files = given if isinstance(given, list | tuple) else [given]
    for file in files:
        if not isinstance(file, str | os.PathLike) and not hasattr(file, "open"):
            raise TypeError(f"shipped is a path or a package resource, not {type(file).__name__}")
    return tuple(_path(file) if isinstance(file, str | os.PathLike) else file for file in files)


def _store(value: Any) -> str:
    if not isinstance(value, str) or not (value == "memory" or value.startswith(_REDIS_SCHEMES)):
        raise ValueError
    return value


_COUNT = _Rule(
    f"a whole number from 1 to {MAX_PARALLELISM}", _whole(1, MAX_PARALLELISM), optional=True
)
_RULES = {
    "mode": _one_of(*get_args(ModeName)),
    "verify": _Rule("True or False", _flag),
    "preset": _one_of("fast", "default", "thorough"),
    "budget": _Rule("a number of seconds, 0 or more", _seconds, optional=True),
    "max_trials": _Rule("a whole number, 1 or more", _whole(1), optional=True),
    "shortlist": _Rule("a whole number, 1 or more", _whole(1), optional=True),
    "overhead": _Rule("a share of the calls' time, 0 or more, such as 0.1", _share),
    "seed": _Rule("a whole number, 0 or more", _whole(0)),
    "cold_cache": _Rule("True or False", _flag, optional=True),
    "workers": _COUNT,
    "threads": _COUNT,
    "isolate": _Rule("True, False or a time limit in seconds", _flag_or_limit),
    "cache_dir": _Rule("the path of a folder", _path, optional=True),
    "store": _Rule("'memory' or a redis:// URL", _store, optional=True),
    "record": _Rule("the path of a file", _path, optional=True),
    "shipped": _Rule("an exported file, or a list of them", shipped_files, optional=True),
}
_VARIABLES = {name: f"RUDATUNE_{name.upper()}" for name in _RULES}
_FLAG_WORDS = dict.fromkeys(["1", "true", "yes", "on"], True) | dict.fromkeys(
    ["0", "false", "no", "off"], False
)

_configured: dict[str, Any] = {}
_UNSET = object()
_changing = threading.RLock()
# Oldest first. A `configure` outside any `with` drops out as soon as its result is discarded.
_unended: list[weakref.ref[Configuration]] = []
_listeners: list[Callable[[], None]] = []


def validate(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The given settings in their plain forms, or a `ValueError` that names the bad one."""
    for name in settings:
        if name not in _RULES:
            raise ValueError(f"unknown setting {name!r}: the settings are {', '.join(_RULES)}")
    return {name: _convert(name, value, name) for name, value in settings.items()}


def _convert(name: str, value: Any, origin: str) -> Any:
    rule = _RULES[name]
    if value is None and rule.optional:
        return None
    try:
        return rule.convert(value)
    except (TypeError, ValueError, OverflowError):
        choices = rule.choices + (", or None" if rule.optional else "")
        secret = name == "store" and any(mark in str(value) for mark in "@=")
        shown = "the URL given" if secret else repr(value)
        raise ValueError(f"{origin} must be {choices}, not {shown}") from None


def _from_text(name: str, text: str) -> Any:
    word = text.lower()
    if name in ("cache_dir", "record"):
        return text
    if word == "none":
        return None
    if name == "shipped":
        return [path for path in text.split(os.pathsep) if path]
    if name == "store":
        return word if word == "memory" else text
    if name in ("cold_cache", "isolate", "verify") and word in _FLAG_WORDS:
        return _FLAG_WORDS[word]
    for number in (int, float):
        try:
            return number(word)
        except ValueError:
            continue
    return word


def resolve(own: Mapping[str, Any] = {}, call: Mapping[str, Any] = {}) -> Settings:
    """The settings in force, given a tuner's own and a call's, both already validated."""
    above = {**_configured, **call}
    environment = {
        name: _convert(name, _from_text(name, text), f"{_VARIABLES[name]} (the setting {name})")
        for name, text in _environment_texts().items()
        if name not in above
    }
    return Settings(**{**own, **environment, **above})


def _environment_texts() -> dict[str, str]:
    """By setting, of the variables that are set."""
    texts = {name: os.environ.get(variable, "").strip() for name, variable in _VARIABLES.items()}
    return {name: text for name, text in texts.items() if text}


def configured() -> dict[str, Any]:
    """What `configure` has set, for a child process. A resource in a zip file cannot be sent."""
    if not _configured.get("shipped"):
        return dict(_configured)
    return _configured | {"shipped": [f for f in _configured["shipped"] if isinstance(f, Path)]}


def on_change(listener: Callable[[], None]) -> Callable[[], None]:
    """A decorator: `listener` is called whenever `configure` sets or restores something."""
    _listeners.append(listener)
    return listener


class Configuration:
    """What `configure` returns. Leaving a `with` block puts back what it replaced.

    Blocks of different threads or tasks may end in any order. One that ends under a later block
    leaves that block's settings in force, and hands it the values to put back.
    """

    def __init__(self, settings: dict[str, Any]) -> None:
        with _changing:
            self._before = {name: _configured.get(name, _UNSET) for name in settings}
            _unended[:] = [*(each for each in _unended if each()), weakref.ref(self)]
            _replace_configured({**_configured, **settings})

    def __enter__(self) -> None:
        return None

    def __exit__(self, *exception: object) -> None:
        with _changing:
            blocks = [block for each in _unended if (block := each())]
            later = blocks[blocks.index(self) + 1 :] if self in blocks else []
            _unended[:] = [weakref.ref(block) for block in blocks if block is not self]
            restored = dict(_configured)
            for name, value in self._before.items():
                next((b._before for b in later if name in b._before), restored)[name] = value
            _replace_configured({n: value for n, value in restored.items() if value is not _UNSET})


def configure(**settings: Unpack[SettingsArguments]) -> Configuration:
    """Change settings for the whole process, at once.

    They take precedence over the environment and over each tuner's own.

    Args:
        **settings: Any of those in docs/api.md, such as `mode="frozen"`.

    Returns:
        A context manager. In a `with` block, the settings hold only until its end.

    Raises:
        ValueError: A setting is unknown or has a bad value.

    Example:
        >>> from rudatune import LocalTuner, Tunable, TunableSet, configure
        >>> tunables = TunableSet(type).with_(Tunable("abs", abs))
        >>> with configure(mode="off"):
        ...     LocalTuner("example").execute("cpu", tunables, (-1,))  # runs untuned
        1
    """
    return Configuration(validate(settings))


def _replace_configured(settings: dict[str, Any]) -> None:
    global _configured
    _configured = settings
    for listener in _listeners:
        listener()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_changing.acquire,
        after_in_parent=_changing.release,
        after_in_child=_changing.release,
    )
