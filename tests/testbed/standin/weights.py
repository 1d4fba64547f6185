"""Find the model as an engine with no route to the hub would."""

import json
import os

from .faults import die


def hf_home():
    return os.environ.get("HF_HOME") or os.path.expanduser("~/.cache/huggingface")


def _read(path):
    with open(path) as file:
        return file.read()


def find(settings):
    """The model's directory."""
    if settings.model.startswith("/"):
        if not os.path.exists(f"{settings.model}/config.json"):
            die(f"ValueError: Invalid repository ID or local directory: {settings.model!r}.")
        return settings.model
    hub = os.environ.get("HF_HUB_CACHE") or f"{hf_home()}/hub"
    folder = f"{hub}/models--{settings.model.replace('/', '--')}"
    revision = settings.text("revision", "main")
    if os.path.exists(f"{folder}/refs/{revision}"):
        revision = _read(f"{folder}/refs/{revision}")
    if not os.path.exists(f"{folder}/snapshots/{revision}/config.json"):
        die(
            "huggingface_hub.errors.LocalEntryNotFoundError: Cannot find an appropriate cached "
            "snapshot folder for the specified revision on the local disk and outgoing traffic "
            "has been disabled."
        )
    return f"{folder}/snapshots/{revision}"


def read_config(directory, settings):
    config = json.loads(_read(f"{directory}/config.json"))
    heads = config.get("num_attention_heads", settings.tp)
    if heads % settings.tp:
        die(
            f"ValueError: Total number of attention heads ({heads}) must be divisible by tensor "
            f"parallel size ({settings.tp})."
            if settings.vllm
            else f"AssertionError: {heads} is not divisible by {settings.tp}"
        )
    return config


def check_shards(directory):
    index = f"{directory}/model.safetensors.index.json"
    shards = json.loads(_read(index))["weight_map"].values() if os.path.exists(index) else ()
    for shard in set(shards):
        with open(f"{directory}/{shard}", "rb") as file:
            length = int.from_bytes(file.read(8), "little")
            tensors = json.loads(file.read(length)).values()
            size = max(tensor.get("data_offsets", [0])[-1] for tensor in tensors)
            if file.seek(0, os.SEEK_END) != 8 + length + size:
                die(
                    "safetensors_rust.SafetensorError: Error while deserializing header: "
                    "incomplete metadata, file not fully covered"
                )
