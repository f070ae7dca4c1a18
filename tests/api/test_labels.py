import io

import pytest

from packcall._data._labels import Labels
from packcall.runtime._model._metadata import MAX_TEXT_BYTES


def labels(text, encoding="utf-8"):
    return Labels("labels.txt", io.BytesIO(text.encode(encoding)))


@pytest.mark.parametrize(
    "text",
    [
        "cat\nhot dog\ncafé",
        "\ufeffcat\r\nhot dog\r\ncafé\r\n",
        "cat\rhot dog\rcafé\r",
        "\ncat \n\n hot dog\ncafé\n\n\n",
        "0 cat\n1 hot dog\n2 café\n",
        "   0  cat\n\n   2  café\n   1  hot dog\n",
        "0: cat\n1:hot dog\n2 : café\n",
        "0\tcat\n1\thot dog\n2\tcafé\n",
        "0,cat\n1,hot dog\n2, café\n",
        'index;name\n0;"cat"\n1;"hot dog"\n2;café;\n',
        "{0: 'cat',\n 1: 'hot dog',\n 2: 'café'}",
        '{\n  "0": "cat",\n  "1": "hot dog",\n  "2": "café"\n}\n',
        'index,mid,display_name\n0,/m/1,cat\n1,/m/2,"hot dog"\n\n2,/m/3,café\n',
        'Pets\n\nIndex;MID;Display Name\n0;/m/1;cat\n1;/m/2;"hot dog"\n2;/m/3;café\n',
        "id\tmid\tname\n0\t/m/1\tcat\n1\t/m/2\thot dog\n2\t/m/3\tcafé\n",
        "Label,Index\ncafé,2\ncat,0\nhot dog,1\n",
        "# pets\ncat\nhot dog\ncafé\n",
    ],
)
def test_the_forms_that_people_have(text):
    assert labels(text).for_classes(3) == ({0: "cat", 1: "hot dog", 2: "café"}, "labels.txt", {})


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("cat\n\ndog\n", {0: "cat", 2: "dog"}),
        ("\ncat\ndog\n", {1: "cat", 2: "dog"}),
        ("0 cat\n2 dog\n", {0: "cat", 2: "dog"}),
        ("1 cent\n2 cents\n5 cents\n", {0: "1 cent", 1: "2 cents", 2: "5 cents"}),
        ("1 leg\n2 legs\n3 legs\n", {0: "1 leg", 1: "2 legs", 2: "3 legs"}),
        ("1 a\n2 b\n3 c\n", {0: "a", 1: "b", 2: "c"}),
        ("???\na\nb\nc\n", {0: "a", 1: "b", 2: "c"}),
        ("Label\na\nb\nc\n", {0: "a", 1: "b", 2: "c"}),
        ("a\nname, id\nc\n", {0: "a", 1: "name, id", 2: "c"}),
        ("background\na\nb\n", {0: "background", 1: "a", 2: "b"}),
        ("#1\n#2\nb\n", {0: "#1", 1: "#2", 2: "b"}),
        ("2\n1\n0\n", {0: "2", 1: "1", 2: "0"}),
    ],
)
def test_the_class_count_settles_what_is_ambiguous(text, expected):
    naming = labels(text).for_classes(3)
    assert naming.names == expected


@pytest.mark.parametrize("text", ["a\nb\n", "a\nb\nc\nd\n", "0 a\n7 b\n", "0 a\n1 b\n"])
def test_another_models_labels_do_not_fit(text):
    assert labels(text).for_classes(3) is None
    assert "for 3 classes, so the names would be wrong" in labels(text).misfit(3)


@pytest.mark.parametrize(
    ("text", "encoding", "message"),
    [
        (" \n\n", "utf-8", "no labels"),
        ("cat", "utf-16", "Save the labels as UTF-8"),
        ("0 a\n1 b\nc\n3 d\n", "utf-8", "line 3, 'c', has no index"),
        ("0 a\n1 b\n\n1 c\n2 d\n", "utf-8", "line 4, '1 c', repeats an index"),
    ],
)
def test_refusals(text, encoding, message):
    with pytest.raises(ValueError, match=f"labels.txt: .*{message}"):
        labels(text, encoding).for_classes(3)


def test_size_is_limited():
    with pytest.raises(ValueError, match="at most 16 MiB"):
        labels("a" * (MAX_TEXT_BYTES + 1))
