"""Make the classes that users may replace with their own."""

import pkgutil
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from colibri_jax.errors import SettingsError

T = TypeVar("T")


def make(choice: str | Callable[..., Any], built_in: Mapping[str, Callable[..., T]], base: type[T], *sizes: int) -> T:
    """An instance of `base`, from a built-in name, an import path, or whatever makes one of `sizes`."""
    maker = (built_in.get(choice) or imported(choice, base)) if isinstance(choice, str) else choice
    if isinstance(maker, type) and not issubclass(maker, base):
        raise SettingsError(f"{maker.__name__} is not a subclass of colibri_jax.{base.__name__}.")
    if not isinstance(made := maker(*sizes), base):
        raise SettingsError(f"{choice!r:.80} made {made!r:.80}, which is not a colibri_jax.{base.__name__}.")
    return made


def imported(path: str, base: type[T], *folders: Path) -> type[T]:
    """These folders and the working one are searched too, but last."""
    usual = sys.path[:]
    sys.path += [*map(str, folders), ""]
    try:
        found = pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError, SyntaxError) as error:
        raise SettingsError(
            f"Cannot import {path}: {error}. Write it as module:Class, of a module in the working folder or installed."
        ) from error
    finally:
        sys.path[:] = usual
    if not (isinstance(found, type) and issubclass(found, base)):
        raise SettingsError(f"{path} is not a subclass of colibri_jax.{base.__name__}.")
    return found
