"""Checkpoints of real sizes whose files are sparse: a header, then a hole."""

import json
from math import prod

ITEM_BYTES = {"F32": 4, "I32": 4, "BF16": 2, "F16": 2, "F8_E4M3": 1, "U8": 1}


def write_headers(folder, config, tensors):
    """`tensors` gives each name its (safetensors dtype, shape)."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    entries, position = {}, 0
    for name, (dtype, shape) in tensors.items():
        stop = position + prod(shape) * ITEM_BYTES[dtype]
        entries[name], position = {"dtype": dtype, "shape": list(shape), "data_offsets": [position, stop]}, stop
    header = json.dumps(entries).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(8 + len(header) + position)
    return folder


def transformers_tensors(config):
    """What transformers' own model of this config holds, built on the meta device."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    auto = AutoModelForImageTextToText if "vision_config" in config else AutoModelForCausalLM
    with torch.device("meta"):
        model = auto.from_config(AutoConfig.for_model(**json.loads(json.dumps(config))))
    return {name: ("BF16", tuple(value.shape)) for name, value in model.named_parameters()}
