"""Multimodal Gemma 3: the text model behind a SigLIP tower."""

from dataclasses import replace

from layers.models.common import under_prefix
from layers.models.families.gemma import GEMMA3_DEFAULTS, describe_gemma3
from layers.models.fields import Fields
from layers.models.registry import Family
from layers.models.spec import ModelSpec
from layers.vision.siglip import gemma3_towers


def describe(fields: Fields) -> ModelSpec:
    text = describe_gemma3(fields.text_config(GEMMA3_DEFAULTS))
    text = under_prefix(text, "language_model.model", "language_model.lm_head")
    return replace(text, towers=gemma3_towers(fields, text.hidden))


FAMILIES = (Family("gemma3", "Gemma 3", ("Gemma3ForConditionalGeneration",), describe),)
