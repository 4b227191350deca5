"""Completes a LLaVA checkpoint with what lies outside its config.json and weights: the tower and its preprocessing."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from samebits.checkpoints import huggingface
from samebits.checkpoints.source import Checkpoint, StoredTensors
from samebits.errors import CheckpointError

MOE_TYPES = ("moe_llava_phi", "moe_llava_stablelm", "moe_llava_qwen")
MOE_TOWER = "image_tower.image_tower.vision_model"
_DEEPSPEED_FILES = "*mp_rank_*_model_states.pt"


def refuse_deepspeed_folder(path: Path) -> None:
    """A trainer's folder that also has whole weights is an ordinary checkpoint."""
    has_states = any(path.glob(_DEEPSPEED_FILES)) or any(path.glob(f"*/{_DEEPSPEED_FILES}"))
    has_weights = any(path.glob("model*.safetensors")) or any(path.glob("pytorch_model*.bin"))
    if path.match(_DEEPSPEED_FILES) or (has_states and not has_weights):
        raise CheckpointError(
            f"{path} was written by DeepSpeed's save_checkpoint, which is not implemented: "
            "save the model with save_pretrained"
        )


def completed(checkpoint: Checkpoint) -> Checkpoint:
    """The config gains `vision_config` and `image_processor` where it lacks them. Other models stay as they are."""
    config = checkpoint.config
    if config.get("model_type") == "llava":
        return replace(checkpoint, config={"image_processor": _processor(checkpoint.folder), **config})
    if config.get("model_type") not in MOE_TYPES:
        return checkpoint
    tower = cache(partial(_named_tower, checkpoint))
    if "vision_config" not in config:  # a converted folder has it
        vision = tower().config.get("vision_config") or tower().config
        kind = {"model_type": tower().config.get("model_type")}
        config = {**config, "vision_config": {**vision, **kind}, "image_processor": _processor(tower().folder)}

    def open_tensors() -> StoredTensors:
        own = checkpoint.open_tensors()
        if any(MOE_TOWER in name for name in own.tensors):
            return own
        other = tower().open_tensors()
        parts = ("vision_model.", "embeddings.", "pre_layrnorm.", "encoder.")  # and not the text half
        tensors = {
            f"{MOE_TOWER}.{name.removeprefix('vision_model.')}": tensor
            for name, tensor in other.tensors.items()
            if name.startswith(parts)
        }
        return StoredTensors({**own.tensors, **tensors}, (*own.files, *other.files))

    return replace(checkpoint, config=config, open_tensors=open_tensors)


def _named_tower(checkpoint: Checkpoint) -> Checkpoint:
    """From a folder in the checkpoint's, any other folder, or the hub."""
    name = checkpoint.config.get("mm_image_tower")
    if not isinstance(name, str) or not name:
        raise CheckpointError(f"{checkpoint.name}: the config's mm_image_tower must name a CLIP or SigLIP model")
    beside = checkpoint.folder / name if checkpoint.folder else None
    try:
        return huggingface.open_checkpoint(str(beside) if beside and beside.is_dir() else name, None)
    except CheckpointError as error:
        raise CheckpointError(f"{checkpoint.name} needs its image tower (mm_image_tower): {error}") from None


def _processor(folder: Path | None) -> Mapping[str, Any]:
    """The image processor's settings, from either of the files that `transformers` keeps them in."""
    if folder is None:
        return {}
    joint, alone = folder / "processor_config.json", folder / "preprocessor_config.json"
    nested = huggingface.read_json(joint).get("image_processor") if joint.is_file() else None
    return nested or (huggingface.read_json(alone) if alone.is_file() else {})
