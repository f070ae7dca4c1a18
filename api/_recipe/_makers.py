"""What the makers of models write down: Ultralytics' metadata, and timm's and Hugging Face's files.

A file beside a model counts only if it fits that model's input and classes, since a folder may hold
several models. One that cannot be read is someone else's file of the same name, and is passed over.
"""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from packcall._data._documents import parse_document
from packcall._data._images import Layout, layout_of
from packcall._data._labels import Labels, read_labels
from packcall._files import read_text
from packcall._heads._yolo import names_rt_detr
from packcall._model import ModelFile
from packcall._options import Preprocess
from packcall._options._declaring import changed, parse
from packcall.runtime import ModelInfo, TensorInfo

_NAMES = "config.json", "preprocessor_config.json", "metadata.yaml"
_MAX_BYTES = 16 << 20
_PILLOWS_FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic", 4: "box"}
_RT_DETR_QUERIES = 300


class Maker(NamedTuple):
    fields: Mapping[str, Any] = {}  # Those of a recipe, and `size`.
    properties: Mapping[str, str] = {}
    labels: Labels | None = None
    files: Sequence[Path] = ()


def beside(model: Path) -> list[Path]:
    """Return a maker's files beside a model. Hugging Face has its exports below, in onnx/."""
    for folder in model.parent, *([model.parent / ".."] if model.parent.name == "onnx" else []):
        if found := [folder / name for name in _NAMES if (folder / name).is_file()]:
            return found
    return []


def read(model: ModelFile, inputs: Sequence[TensorInfo]) -> Maker:
    files = beside(model.path) if model.path else []
    layout = next(filter(None, (layout_of(x.shape) for x in inputs if len(x.shape) > 2)), None)
    documents: dict[str, Any] = {}
    for path in files:
        with contextlib.suppress(ValueError, OSError):
            documents[path.name] = parse_document(read_text(path, _MAX_BYTES), str(path))
    for reader in (_timm, _transformers, _ultralytics) if documents else ():
        with contextlib.suppress(LookupError, TypeError, ValueError, AttributeError):
            fields, properties, names = reader(documents, layout, model.info)
            size = fields.get("size")
            fits = (
                not (layout and size) or layout.width < 0 or size == (layout.width, layout.height)
            )
            if fits and _has_classes(model.info, properties):
                labels = read_labels(names, "its maker's files") if names else None
                return Maker(
                    {**changed(parse(Preprocess, fields)), "size": size}, properties, labels, files
                )
    return Maker()


_Read = tuple[dict[str, Any], dict[str, str], Any]  # Fields, properties, and any names of classes.


def _has_classes(info: ModelInfo, properties: Mapping[str, str]) -> bool:
    """DETR has one more column than it has classes."""
    if not (count := int(properties.get("num_classes", 0))):
        return True
    counts = {count, count + 1} if "detr" in properties.get("model_type", "") else {count}
    return any(not x.shape or counts & {*x.shape} or x.shape[-1] < 0 for x in info.outputs)


def _timm(documents: Mapping[str, Any], layout: Layout | None, info: ModelInfo) -> _Read:
    config = documents["config.json"]
    stated = config["pretrained_cfg"]
    tested = stated.get("test_input_size") or [0, 0, 0]
    is_test_size = (
        layout and tested[1:] == [layout.height, layout.width] != stated["input_size"][1:]
    )
    _, height, width = tested if is_test_size else stated["input_size"]
    crop = (is_test_size and stated.get("test_crop_pct")) or stated.get("crop_pct", 0.875)
    fields = {
        **_in_pixels(stated["mean"], stated["std"], 1 / 255),
        **(
            {"resize": "stretch"} if stated.get("crop_mode") == "squash" else {"crop": min(crop, 1)}
        ),
        "filter": stated.get("interpolation"),
        "size": (width, height),
    }
    return fields, {"num_classes": str(config["num_classes"])}, config.get("label_names")


def _transformers(documents: Mapping[str, Any], layout: Layout | None, info: ModelInfo) -> _Read:
    config = documents.get("config.json", {})
    names = config.get("id2label", {})
    properties = {"num_classes": str(len(names)), "model_type": config.get("model_type", "")}
    if not (layout and (stated := documents.get("preprocessor_config.json"))):
        return {}, {"num_classes": str(len(config["id2label"]))}, _unless_numbered(names)

    scale = stated.get("rescale_factor", 1 / 255) if stated.get("do_rescale", True) else 1
    is_normalised = stated.get("do_normalize", "image_mean" in stated)
    mean, std = (stated["image_mean"], stated["image_std"]) if is_normalised else (0, 1)
    fields = _in_pixels(mean, std, scale)
    fields["filter"] = _PILLOWS_FILTERS.get(stated.get("resample", 2))  # Bilinear is usual.
    fields["bgr"] = bool(stated.get("do_flip_channel_order"))
    size = stated.get("size")
    if stated.get("crop_size") and stated.get("do_center_crop", True):
        fields["size"] = _size(stated["crop_size"])
        fields["crop"] = min(min(fields["size"]) / min(_size(size)), 1)
    elif stated.get("crop_pct") and min(_size(size)) < 384:  # ConvNeXt's stretches from 384.
        fields |= {"size": _size(size), "crop": stated["crop_pct"]}
    elif "detr" in properties["model_type"] and not (isinstance(size, dict) and "height" in size):
        fields["resize"] = "stretch"  # It takes any size, and an export has fixed one.
    else:
        fields |= {"size": _size(size), "resize": "stretch"}
    return fields, properties, _unless_numbered(names)


def _unless_numbered(names: Mapping[str, str]) -> Mapping[str, str] | None:
    return None if all(re.fullmatch(r"LABEL_\d+", each) for each in names.values()) else names


def _size(stated: Any) -> tuple[int, int]:
    if isinstance(stated, dict) and "width" in stated:
        return int(stated["width"]), int(stated["height"])
    side = int(stated["shortest_edge"] if isinstance(stated, dict) else stated)
    return side, side


def _in_pixels(mean: Any, std: Any, scale: float) -> dict[str, Any]:
    """Turn a mean and a std of rescaled pixels into those of pixels from 0 to 255."""
    mean, std = (np.round(np.atleast_1d(each) / scale, 6).tolist() for each in (mean, std))
    return {"mean": mean, "std": std, "bgr": False}


def _ultralytics(documents: Mapping[str, Any], layout: Layout | None, info: ModelInfo) -> _Read:
    stated = documents["metadata.yaml"]
    properties = {key: x if isinstance(x, str) else json.dumps(x) for key, x in stated.items()}
    return dict(of_ultralytics(properties, info)), properties, stated["names"]


def of_ultralytics(properties: Mapping[str, str], info: ModelInfo) -> Mapping[str, Any]:
    """Return the fields for a model whose properties are Ultralytics', or YOLOv5's."""
    if not ("names" in properties and properties.keys() & {"task", "stride"}):
        return {}
    fields = {
        "mean": (0.0,),
        "std": (255.0,),
        "bgr": False,
        "resize": "letterbox",
        "filter": "linear",
    }
    if sizes := [int(each) for each in re.findall(r"\d{1,5}", properties.get("imgsz", ""))][:2]:
        fields["size"] = sizes[-1], sizes[0]
    # An older RT-DETR does not name itself. Its rows have a score for each class.
    has_its_rows = properties.get("task") == "detect" and any(
        each.shape[1:2] == (_RT_DETR_QUERIES,) and each.shape[2:] != (6,) for each in info.outputs
    )
    if properties.get("task") == "classify":
        fields |= {"resize": "crop", "crop": 1.0, "filter": "bilinear"}
    elif has_its_rows or names_rt_detr(properties):
        fields["resize"] = "stretch"
    return fields
