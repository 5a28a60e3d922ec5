"""The build backend: maturin's, but for leaving out the verbs transport where it cannot be built.

The setting ``verbs``, as in ``pip install -C verbs=yes``, is ``yes``, ``no`` or ``auto``.
"""

import os
import shlex
import subprocess
from collections.abc import Mapping
from typing import Any

import maturin
from maturin import (
    build_sdist,
    get_requires_for_build_editable,
    get_requires_for_build_sdist,
    get_requires_for_build_wheel,
    prepare_metadata_for_build_editable,
    prepare_metadata_for_build_wheel,
)

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_editable",
    "prepare_metadata_for_build_wheel",
]

Settings = Mapping[str, Any] | None

os.environ["MATURIN_NO_MISSING_BUILD_BACKEND_WARNING"] = "1"


def _includes_verbs(choice: str) -> bool:
    if choice not in ("yes", "no", "auto"):
        raise SystemExit(f"The setting verbs must be yes, no or auto, not {choice!r}.")
    if choice == "no":
        return False
    check = subprocess.run(["bash", "scripts/check-verbs-tools", "pip install -C verbs=no ..."])
    if check.returncode != 0:
        if choice == "yes":
            raise SystemExit(check.returncode)
        print("Building without the verbs transport.")
    return check.returncode == 0


def _for_maturin(settings: Settings) -> Settings:
    if _includes_verbs((settings or {}).get("verbs", "auto")):
        return settings
    arguments = [*maturin.get_maturin_pep517_args(settings), "--no-default-features"]
    return {"maturin.build-args": shlex.join(arguments)}


def build_wheel(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    return maturin.build_wheel(wheel_directory, _for_maturin(config_settings), metadata_directory)


def build_editable(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    settings = _for_maturin(config_settings)
    return maturin.build_editable(wheel_directory, settings, metadata_directory)
