"""A set gives its right score, or a refusal that names the cause. It never gives a wrong number."""

import json
import unicodedata
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import packcall
from modelgen import tiny
from support import pictures

pytestmark = [pytest.mark.one_binding, pytest.mark.usefixtures("here")]

NAMES = ["ant", "bee", "cow"]
PICTURE = object()  # In a layout, this stands for a picture of 32 by 32.
LINE = "1 0.5 0.5 0.5 0.25"
VOC = """<annotation><size><width>32</width><height>32</height></size><object><name>bee</name>
<bndbox><xmin>8</xmin><ymin>12</ymin><xmax>24</xmax><ymax>20</ymax></bndbox>
</object></annotation>"""


def write(layout):
    for name, content in layout.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        if content is PICTURE:
            pictures.save(name, 0, (32, 32))
        elif isinstance(content, np.ndarray):
            Image.fromarray(content.astype(np.uint8)).save(name)
        else:
            Path(name).write_text(content, "utf-8")


def coco(file, names=NAMES, bbox=(8, 12, 16, 8), size=32, **more):
    bee = names.index("bee")
    return json.dumps(
        {
            "images": [{"id": 1, "file_name": file, "width": size, "height": size}],
            "annotations": [{"image_id": 1, "category_id": bee, "bbox": bbox, **more}],
            "categories": [{"id": key, "name": name} for key, name in enumerate(names)],
        }
    )


def yolo(line=LINE, settings="val: images\nnames: [ant, bee, cow]"):
    return {"set/images/a.jpg": PICTURE, "set/labels/a.txt": line, "set/data.yaml": settings}


def detector():
    rows = np.zeros((1, 7, 21))
    rows[0, :, 0] = 0.5, 0.5, 0.5, 0.25, 0, 0.9, 0
    return tiny.fixed_outputs(rows)


OBJECTS = {
    "Pascal VOC": {"set/JPEGImages/a.jpg": PICTURE, "set/Annotations/a.xml": VOC},
    "XML beside its picture": {"set/a.jpg": PICTURE, "set/a.xml": VOC},
    "Darknet": {"set/obj/a.jpg": PICTURE, "set/obj/a.txt": "0" + LINE[1:], "set/obj.names": "bee"},
    "a confidence": yolo(f"{LINE} 0.87"),
    "keypoints after the box": yolo(f"{LINE} 0.5 0.5 2 0.4 0.5 2"),
    "a repeated line": yolo(f"{LINE}\n{LINE}"),
    "a cache beside the picture": yolo() | {"set/images/a.npy": "a cache"},
    "a list as val": yolo(settings="val: [images]\nnames: [ant, bee, cow]"),
    "another machine's path": yolo(settings="path: C:\\sets\\x\nval: .\\images\nnc: 3"),
    "classes in another order": yolo("0" + LINE[1:], "val: images\nnames: [bee, cow, ant]"),
    "a folder with images in its name": {
        "set/drone_images/images/a.jpg": PICTURE,
        "set/drone_images/labels/a.txt": LINE,
        "set/dataset.yaml": "val: drone_images/images\nnames: [ant, bee, cow]",
    },
    "a prefix": {"set/images/a.jpg": PICTURE, "set/result.json": coco("/upload/7/images/a.jpg")},
    "backslashes": {"set/data/a.jpg": PICTURE, "set/labels.json": coco("D:\\data\\a.jpg")},
    "a parent class": {
        "set/a.jpg": PICTURE,
        "set/_annotations.coco.json": coco("a.jpg", ["animals", *NAMES]),
    },
    "iscrowd as a bool, and no area": {
        "set/a.jpg": PICTURE,
        "set/x.json": coco("a.jpg", iscrowd=False, area=float("nan")),
    },
    "a picture made smaller since": {
        "set/a.jpg": PICTURE,
        "set/x.json": coco("a.jpg", bbox=(16, 24, 32, 16), size=64),
    },
}


@pytest.mark.parametrize("layout", OBJECTS)
def test_objects_as_tools_export_them(on, layout):
    write(OBJECTS[layout])
    found = packcall.evaluate(detector(), "set", labels=NAMES, on=on)
    assert (found.samples, found.metrics["map"], found.skipped) == (1, 1, [])


@pytest.mark.parametrize(
    ("layout", "data", "cause"),
    [
        ({"a.jpg": PICTURE, "x.csv": "file,xmin,class\na.jpg,8,bee"}, "x.csv", "table of boxes"),
        ({"set/images/a.jpg": PICTURE, "set/a.proto": ""}, "set", "images/.*packcall reads"),
        (yolo(settings="val: images\nnames:\n\t- ant"), "set", "malformed YAML at line 3"),
        (yolo(f"{LINE} 0.87 1"), "set", "not a class and a box"),
        (yolo(f"1 0.95 {LINE[2:]}\n1 0.9 {LINE[2:]}"), "set", "confidence must come after"),
        ({"a.jpg": PICTURE, "x.json": coco("a.jpg", bbox=[0.2] * 4)}, "x.json", "in fractions"),
        ({"a.jpg": PICTURE, "x.json": coco("a.jpg", segmentation={})}, "x.json", "field `size`"),
        (yolo("1 16 16 16 8"), "set", "in fractions"),
        (yolo("7" + LINE[1:], "val: images"), "set", "the label 7.*--label-map"),
    ],
)
def test_what_is_not_read_is_named(on, layout, data, cause):
    write(layout)
    with pytest.raises(ValueError, match=cause):
        packcall.evaluate(detector(), data, labels=NAMES, on=on)


def top1(on, table, **options):
    for index in range(3):
        pictures.save(f"images/{index}.png", index)
    Path("set.csv").write_text(table, "utf-8")
    return packcall.evaluate(tiny.mean_colour(), "set.csv", on=on, **options).metrics["top1"]


def table(*labels, file="{}.png"):
    return "\n".join(f"{file.format(index)},{label}" for index, label in enumerate(labels))


@pytest.mark.parametrize(
    "text",
    [
        "id,label\n" + table(*NAMES, file="{}"),
        table(*NAMES, file="C:\\work\\images\\{}.png"),
        "file,cow,ant,bee\n" + table("0,1,0", "0,0,1", "1,0,0"),
        table("Ant", "BEE", " cow"),
    ],
)
def test_tables_as_tools_export_them(on, text):
    assert top1(on, text, labels=NAMES) == 1


@pytest.mark.parametrize(
    ("pictures", "listing"),
    [
        (["a.png", "b.png"], "file,label\na.png,0\nb.png,0"),
        (["0/a.png", "1/b.png"], "id,name\n0,ant\n1,bee"),
        (["0/0.png", "1/0.png"], "id,name\n0,ant\n1,bee"),
        (["0/a.png", "0/b.png"], "id,name\n0,ant\n1,bee"),
    ],
)
def test_a_folders_labels_csv_lists_its_samples_unless_it_has_class_folders(on, pictures, listing):
    write({"val/labels.csv": listing, **{f"val/{name}": PICTURE for name in pictures}})
    assert packcall.evaluate(tiny.mean_colour(), "val", on=on).samples == 2


@pytest.mark.parametrize("suffix", [".png", ""])
def test_a_labels_csv_that_lists_samples_comes_before_the_names_of_their_folders(on, suffix):
    for index in range(3):
        pictures.save(f"val/camera{2 - index}/{index}.png", index)
    write({"val/labels.csv": f"camera2/0{suffix},0\ncamera1/1{suffix},1\ncamera0/2{suffix},2"})
    found = packcall.evaluate(tiny.mean_colour(), "val", on=on)
    assert (found.data, found.metrics["top1"]) == ("val/labels.csv", 1)


def test_an_exact_name_comes_first_in_any_unicode_form(on):
    names = ["Cardigan", "cardigan", "café"]
    assert top1(on, table(*names[:2], unicodedata.normalize("NFD", names[2])), labels=names) == 1


def test_two_classes_of_one_name_are_never_merged(on):
    names = ["crane", "crane", "cow"]
    with pytest.raises(ValueError, match="several classes called 'crane'"):
        top1(on, table(*names), labels=names)
    assert top1(on, table(0, 1, 2), labels=names) == 1


def test_other_ids_are_refused_until_they_are_mapped(on):
    with pytest.raises(ValueError, match="--label-map"):
        top1(on, table(7, 26, 26))
    assert top1(on, table(7, 26, 5), label_map="7=0,26=bee,5=2", labels=NAMES) == 1
    assert top1(on, table(1, 2, 3)) == 1


THIRDS = np.repeat([0, 1, 2], [8, 8, 16])[:, None].repeat(32, axis=1)
PALETTE = np.array([[0, 0, 0], [250, 50, 83], [51, 221, 255]])
COLOUR_MAP = "# label:color_rgb::\nant:0,0,0::\nbee:250,50,83::\ncow:51,221,255::"


def miou(on, classes, masks, **options):
    write({"set/images/a.jpg": PICTURE, **masks})
    model = tiny.fixed_outputs(np.eye(classes.max() + 1)[classes][None])
    return packcall.evaluate(model, "set", on=on, **options).metrics["miou"]


def test_masks_as_tools_export_them(on):
    masks = {"set/masks/a.png": PALETTE[THIRDS], "set/labelmap.txt": COLOUR_MAP}
    assert miou(on, THIRDS, masks, labels=NAMES) == 1


def test_a_black_and_white_mask_may_be_a_jpeg(on):
    white = np.triu(np.ones((32, 32), int))
    assert miou(on, white, {"set/masks/a.jpg": 255 * white}) == 1


@pytest.mark.parametrize(
    ("ids", "cure"),
    [([1, 2, 3], {"label_offset": -1}), ([7, 8, 11], {"label_map": "7=0,8=1,11=2"})],
)
def test_masks_that_are_numbered_otherwise_are_refused_with_the_cure(on, ids, cure):
    masks = {"set/masks/a.png": np.take(ids, THIRDS)}
    with pytest.raises(ValueError, match=f"--{next(iter(cure)).replace('_', '-')}"):
        miou(on, THIRDS, masks)
    assert miou(on, THIRDS, masks, **cure) == 1


def test_of_two_columns_that_may_be_the_labels_neither_is_guessed(on):
    text = "file,species,fold\n" + table("ant,1", "bee,1", "cow,0")
    with pytest.raises(ValueError, match="--label-column species or fold"):
        top1(on, text, labels=NAMES)
    assert top1(on, text, labels=NAMES, label_column="species") == 1


def test_a_split_that_lists_a_missing_picture_is_incomplete(on):
    write(OBJECTS["Pascal VOC"] | {"set/ImageSets/Main/val.txt": "a\nb"})
    found = packcall.evaluate(detector(), "set", labels=NAMES, min="map=0.5", on=on)
    assert (found.outcome, "lists b," in found.skipped[0]) == ("incomplete", True)


@pytest.mark.parametrize("mode", ["P", "LA"])
def test_black_and_white_may_be_in_a_palette_or_in_the_transparency(on, mode):
    white = np.triu(np.ones((32, 32), np.uint8))
    mask = Image.fromarray(1 - white if mode == "P" else np.dstack([0 * white, 255 * white]))
    if mode == "P":
        mask.putpalette([255, 255, 255, 0, 0, 0])
    Path("set/masks").mkdir(parents=True)
    mask.save("set/masks/a.png")
    assert miou(on, white, {}) == 1


def test_masks_whose_palettes_differ_are_refused(on):
    write({"set/images/b.jpg": PICTURE, "set/masks/README": ""})
    for name, colours in ("a", PALETTE), ("b", PALETTE[::-1]):
        mask = Image.fromarray(THIRDS.astype(np.uint8))
        mask.putpalette(colours.ravel().tolist())
        mask.save(f"set/masks/{name}.png")
    with pytest.raises(ValueError, match=r"palette.*labelmap\.txt"):
        miou(on, THIRDS, {})
