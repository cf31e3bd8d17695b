"""Each engine's rules for each family, by the family's name. Every module here has a `VLLM` and an `SGLANG` table."""

from __future__ import annotations

import importlib
import pkgutil

from planner.engines.profile import FamilyRules


def family_table(engine: str) -> dict[str, FamilyRules]:
    modules = (importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__))
    return {family: rules for module in modules for family, rules in getattr(module, engine).items()}
