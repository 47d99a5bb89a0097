"""Builds torchvision and Transformers models by name, with random weights and a labelled batch."""

import difflib
import importlib
import inspect
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from elixir_planner.errors import ElixirError, one_line

DEFAULT_BATCH, DEFAULT_SEQ = 2, 512
# Transformers' tasks, in the order in which one is picked for a config that names no architecture.
_TASKS = (
    "SPEECH_SEQ_2_SEQ",
    "SEQ_TO_SEQ_CAUSAL_LM",
    "MASKED_LM",
    "CAUSAL_LM",
    "CTC",
    "OBJECT_DETECTION",
    "IMAGE_CLASSIFICATION",
    "AUDIO_CLASSIFICATION",
    "SEQUENCE_CLASSIFICATION",
    "TOKEN_CLASSIFICATION",
    "QUESTION_ANSWERING",
    "IMAGE_TEXT_TO_TEXT",
)


def near_matches(name: str, known: Iterable[str]) -> str:
    """The end of a sentence about an unknown name."""
    matches = difflib.get_close_matches(name.lower(), sorted(known), n=4)
    return f". Did you mean {' or '.join(matches)}?" if matches else ""


def _require(package: str, extra: str) -> Any:
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise ElixirError(f"this model needs {package} ({error}): pip install 'elixir-planner[{extra}]'") from error


def from_torchvision(name: str, batch: int | None, seq: int | None) -> tuple[nn.Module, Any]:
    models = _require("torchvision.models", "vision")
    name, batch = name.lower(), batch or DEFAULT_BATCH
    if name not in models.list_models():
        raise ElixirError(f"torchvision has no model {name!r}{near_matches(name, models.list_models())}")
    builder = models.get_model_builder(name)
    family = builder.__module__.split(".")[2]
    if seq and family != "video":
        raise ElixirError(f"torchvision:{name} takes images, so --seq cannot apply. Drop the option")
    no_download = {"weights_backbone": None} if "weights_backbone" in inspect.signature(builder).parameters else {}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        model = builder(weights=None, **no_download)
    # The size that the published weights were trained at. Reading it downloads nothing.
    crop = getattr(next(iter(models.get_model_weights(name))).transforms(), "crop_size", [224])
    height, width = crop[0], crop[-1]
    if family == "detection":
        images = [torch.rand(3, 320, 320) for _ in range(batch)]
        return model, (images, [detection_target(320) for _ in images])
    if family == "video":
        return model, torch.randn(batch, 3, seq or 16, height, width)
    if family == "optical_flow":
        return model, (torch.randn(batch, 3, 128, 128), torch.randn(batch, 3, 128, 128))
    return model, torch.randn(batch, 3, height, width)


def detection_target(size: int, count: int = 2) -> dict[str, torch.Tensor]:
    """Random objects in a square image, with what any of torchvision's detectors asks for."""
    corners = torch.rand(count, 2) * size / 2
    boxes = torch.cat([corners, corners + size / 4 + torch.rand(count, 2) * size / 4], dim=1)
    centres = torch.cat([(boxes[:, :2] + boxes[:, 2:]) / 2, torch.ones(count, 1)], dim=1)
    return {
        "boxes": boxes,
        "labels": torch.ones(count, dtype=torch.int64),
        "masks": torch.randint(2, (count, size, size), dtype=torch.uint8),
        "keypoints": centres[:, None].repeat(1, 17, 1),
    }


def from_transformers(name: str, batch: int | None, seq: int | None) -> tuple[nn.Module, Any]:
    return from_config(_config(name), batch, seq)


def _config(name: str) -> Any:
    """From a folder or file, else the defaults of a model type such as "llama", else from the hub."""
    transformers = _require("transformers", "transformers")
    path = Path(name).expanduser()
    if path.is_dir() and not (path / "config.json").is_file():
        raise ElixirError(f"{name} has no config.json")
    if not path.exists() and name.startswith((".", "/", "~")):
        raise ElixirError(f"there is no folder {name}")
    try:
        if not path.exists() and name.lower() in transformers.CONFIG_MAPPING:
            return transformers.AutoConfig.for_model(name.lower())
        return transformers.AutoConfig.from_pretrained(str(path) if path.exists() else name, trust_remote_code=False)
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise ElixirError(
                f"hf:{name} needs code from its repository, which is never run from here. "
                "Build the model in a function of your own and name it as file.py:function"
            ) from error
        reason = one_line(error)
        hint = "" if path.exists() else near_matches(name, transformers.CONFIG_MAPPING.keys())
        raise ElixirError(f"cannot read the config of hf:{name}: {reason}{hint}") from error


def from_config(config: Any, batch: int | None, seq: int | None) -> tuple[nn.Module, Any]:
    transformers = _require("transformers", "transformers")
    class_name, task = _head(config)
    if hasattr(config, "use_cache"):
        config.use_cache = False  # A key-value cache is of no use in training.
    try:
        model = getattr(transformers, class_name)(config)
    except Exception as error:
        raise ElixirError(f"cannot build {class_name} from its config: {type(error).__name__}: {error}") from error
    return model.train(), labelled_batch(model, task, batch or DEFAULT_BATCH, seq)


def _head(config: Any) -> tuple[str, str]:
    """The class that the config names if its task is known, else the model type's usual one."""
    auto = importlib.import_module("transformers.models.auto.modeling_auto")
    heads: list[tuple[str, str]] = []
    for task in _TASKS:
        names = getattr(auto, f"MODEL_FOR_{task}_MAPPING_NAMES").get(config.model_type, ())
        heads += [(name, task) for name in ([names] if isinstance(names, str) else names)]
    if not heads:
        raise ElixirError(
            f"no sample batch is known for Transformers' {config.model_type!r} models. "
            "Return the model and a batch from a function of your own and name it as file.py:function"
        )
    return next((head for head in heads if head[0] in (config.architectures or ())), heads[0])


def labelled_batch(model: Any, task: str, batch: int, seq: int | None) -> dict[str, Any]:
    """`seq` counts tokens, audio samples or spectrogram frames, whichever the model reads."""
    config, kind = model.config, model.main_input_name
    text = config.get_text_config()

    def tokens(length: int) -> torch.Tensor:
        return torch.randint(min(4, text.vocab_size - 1), text.vocab_size, (batch, length))  # Low ids are special.

    inp: dict[str, Any]
    if kind == "pixel_values":
        if seq:
            raise ElixirError(f"{type(model).__name__} takes images, so --seq cannot apply. Drop the option")
        size = getattr(config, "image_size", 224)
        size = (size, size) if isinstance(size, int) else size
        inp = {kind: torch.randn(batch, getattr(config, "num_channels", 3), *size)}
    elif kind == "input_values" and hasattr(config, "num_mel_bins"):
        inp = {kind: torch.randn(batch, seq or config.max_length, config.num_mel_bins)}
    elif kind == "input_values":
        inp = {kind: torch.randn(batch, seq or 16000)}
    elif kind == "input_features" and hasattr(config, "num_mel_bins"):
        inp = {kind: torch.randn(batch, config.num_mel_bins, 2 * config.max_source_positions)}
    elif kind == "input_features":
        width = getattr(config, "input_feat_per_channel", None) or getattr(config, "feature_projection_input_dim", 80)
        inp = {kind: torch.randn(batch, seq or DEFAULT_SEQ, width)}
    else:
        limit = getattr(text, "max_position_embeddings", None) or DEFAULT_SEQ
        inp = {"input_ids": tokens(seq or (min(limit, DEFAULT_SEQ) if limit > 0 else DEFAULT_SEQ))}

    if task == "QUESTION_ANSWERING":
        positions = torch.randint(inp["input_ids"].shape[1], (2, batch))
        return {**inp, "start_positions": positions[0].clone(), "end_positions": positions[1].clone()}
    labels: Any
    if task == "OBJECT_DETECTION":
        boxes = [torch.rand(2, 4) / 4 + 0.25 for _ in range(batch)]
        labels = [{"class_labels": torch.randint(config.num_labels, (2,)), "boxes": box} for box in boxes]
    elif task == "TOKEN_CLASSIFICATION":
        labels = torch.randint(config.num_labels, inp["input_ids"].shape)
    elif task.endswith("CLASSIFICATION"):
        problem = getattr(config, "problem_type", None)
        is_dense = config.num_labels == 1 or problem in ("regression", "multi_label_classification")
        labels = torch.rand(batch, config.num_labels) if is_dense else torch.randint(config.num_labels, (batch,))
    elif task == "CTC":
        labels = tokens(4)
    elif task == "SPEECH_SEQ_2_SEQ":
        labels = tokens(min(seq or 64, getattr(config, "max_target_positions", 64)))
    else:
        labels = inp["input_ids"].clone()
    return {**inp, "labels": labels}
