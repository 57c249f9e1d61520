"""Malformed dictionaries and summaries get a short refusal that names the file and the field."""

import copy
import json
import os
import random
import shutil
from pathlib import Path

import pytest
import yaml

import fedsweep
from fedsweep import InputError
from tests.partners.summaries.support import (
    KINDS,
    STUDY,
    drafted,
    edit_dictionary,
    rewritten,
    summarised,
    tables_with,
)

pytestmark = [
    pytest.mark.usefixtures("own_folder_and_ledger", "seeded_noise"),
    pytest.mark.filterwarnings("error::RuntimeWarning"),
]
ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 100))
"""Set the variable to fuzz for longer."""
ODD_VALUES = [
    *(None, True, 0, -1, 2, 0.5, -1e9, 1e29, 1e308, -1e308, 1e-320, 10**400),
    *(float("nan"), float("inf"), "", " ", "x", "none", "row", "*", "\0", "\ud800", "x" * 5000),
    *(
        [],
        [[]],
        [None],
        [1, 1],
        [2, 1],
        [-1e308, 1e308],
        ["a", "b"],
        {},
        {"x": 1},
        {"x" * 5000: {}},
    ),
]


def setting(*path, to):
    def change(content):
        for key in path[:-1]:
            content = content[key]
        content[path[-1]] = to

    return change


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda p: p.write_text(p.read_text()[:900]), "is damaged"),
        (lambda p: p.write_text(p.read_text().replace('"name": "c"', '"name": "d"')), "was edited"),
        (lambda p: p.write_text("[1, 2]"), "is not a summary"),
        (lambda p: p.write_text("[" * 100_000), "is damaged"),
        (lambda p: p.write_text("9" * 5000), "is damaged"),
        (lambda p: p.write_text(p.read_text() + " " * 2**23), "is over 8 MiB"),
        (lambda p: shutil.copy("a.json", p), "summarise the same rows"),
    ],
)
def test_a_damaged_summary_is_refused_by_name(files, damage, cause):
    damage(files[2])
    with pytest.raises(InputError, match=f"c.json.*{cause}"):
        fedsweep.value(files)
    assert not Path("sweeps").exists()


@pytest.mark.parametrize(
    ("privacy", "change", "cause"),
    [
        ({}, setting("name", to="a"), "both from 'a'"),
        ({}, setting("summary", to=3), "newer fedsweep"),
        ({}, setting("dictionary", "columns", "age", "centre", to=49.0), "differ in 'age'"),
        ({}, setting("dictionary", "person", to=["mrn"]), "differ in 'person'"),
        ({}, setting("dictionary", "privacy", to="none"), "releases: it has noisy sums"),
        ({}, lambda c: c["releases"].pop("gram"), "releases: its kind of outcome needs"),
        ({}, lambda c: c["releases"]["moment"]["values"].pop(), "releases.moment.values"),
        ({}, setting("releases", "moment", "noise", to=0.001), "releases.moment.noise"),
        ({}, setting("releases", "gram", "bound", to=1.0), "releases.gram.bound"),
        ({}, setting("releases", "counts", "values", 0, to=-100.0), "releases.counts.*below zero"),
        ({}, setting("releases", "feature_sums", "values", 0, to=1e5), "feature_sums.*too large"),
        ({}, setting("releases", "feature_sums", "values", 2, to=550.0), "'ward' is out of range"),
        ({}, setting("releases", "moment", "values", 0, to=1e4), "releases.moment.*too large"),
        ({}, setting("releases", "gram", "values", 0, to=-300.0), "gram.*semi-definite"),
        ("none", setting("dictionary", "privacy", to={}), "products: it has exact sums"),
        ("none", lambda c: c["products"].pop(), "products: .*not of the size"),
        ("none", setting("products", -1, 0, to=500.0), "products.*semi-definite"),
        ("none", setting("products", 0, 0, to=1e6), "products.*range allows"),
        ("none", setting("means", 0, to=float("nan")), "means.0"),
        ("none", setting("means", 0, to=40.0), "means.*'age' is out of range"),
        ("none", setting("means", -1, to=1.5), "means.*'ill' is out of range"),
    ],
)
def test_an_impossible_summary_is_refused_by_name_and_field(frames, privacy, change, cause):
    edit_dictionary(privacy=privacy)
    files = [summarised(n, frame, accept_weaker_privacy=True) for n, frame in frames.items()]
    rewritten(files[2], change)
    with pytest.raises(InputError, match=f"c.json.*{cause}"):
        fedsweep.value(files)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_honest_summaries_of_tiny_tables_are_never_refused(kind):
    frames, options = tables_with(kind)
    drafted(frames["a"], **options)
    files = [summarised(f"p{n}", frames["b"][n : 2 * n], keep_columns="*") for n in range(2, 14)]
    assert fedsweep.value(files, budget=10, keep_columns="ill")["retained"] == 10


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (setting("columns", "age", "scale", to=1e-300), "columns.age.scale: .*too large or too"),
        (setting("columns", "age", "scale", to=1e-20), "columns.age: .*a billion times"),
        (setting("columns", "age", "range", to=[-1e308, 1e308]), "columns.age.range.0"),
        (setting("columns", "ill", to={"levels": ["a", "b"]}), "cannot also be the outcome"),
        (setting("columns", "ward", "levels", to=["\ud800"]), "columns.ward.levels.0"),
        (setting("person", to="age"), "cannot also be the person's id"),
        (setting("outcome", "intervals", to=[5, 9]), "outcome: intervals needs a time"),
        (setting("privacy", "epsilon", to=0), "privacy.epsilon"),
        (setting("columns", "ward", "levels", to=list(range(600))), "the limit is 500"),
        (setting("columns", to={"ward": {"levels": ["east"]}}), "under `columns`, add one"),
        (setting("columns", "age", "unit", to="x" * 300_000), "is over 256 KiB"),
    ],
)
def test_a_bad_dictionary_is_refused_by_name_and_field(frames, change, cause):
    content = yaml.safe_load(STUDY.read_text())
    change(content)
    STUDY.write_text(yaml.safe_dump(content))
    with pytest.raises(InputError, match=f"study.yaml.*{cause}"):
        summarised("a", frames["a"])


@pytest.mark.parametrize("value", ["!!bool maybe", "!!timestamp x", "!!int ''", "2026-13-45"])
def test_a_value_that_yaml_cannot_build_is_refused_by_line(frames, value):
    STUDY.write_text(f"dictionary: 1\nperson: {value}")
    with pytest.raises(InputError, match=r"study\.yaml: the value on line 2 is not a valid"):
        summarised("a", frames["a"])


def mutated(content, rng):
    """Return a copy in which one value, at any depth, is replaced, removed or given another key."""
    content = parent = copy.deepcopy(content)
    while True:
        key = rng.choice(list(parent) if isinstance(parent, dict) else range(len(parent)))
        if not (isinstance(parent[key], dict | list) and parent[key] and rng.random() < 0.8):
            break
        parent = parent[key]
    action, odd = rng.random(), rng.choice(ODD_VALUES)
    if action < 0.1:
        del parent[key]
    elif action < 0.2 and isinstance(parent, dict) and not isinstance(odd, list | dict):
        parent[odd] = parent.pop(key)
    else:
        parent[key] = odd
    return content


def garbled(text, rng):
    """Return the bytes of a text with a piece cut out, and perhaps something put in its place."""
    content, at = text.encode(), rng.randrange(len(text) // 2, len(text))
    tags = b"binary bool int float timestamp set map seq omap".split()
    pieces = [b"", b"\xff", b"{", b"]", b"\t", b"*a ", b"? [1]: ", b"2026-13-45", b"<<: "]
    if rng.random() < 0.4:
        at, pieces = content.rfind(b": ", 0, at) + 2, [b"!!%s " % tag for tag in tags]
    return content[:at] + rng.choice(pieces) + content[at + rng.choice([0, 1, 5, 200]) :]


def refusal(action, *files):
    """Return whether the action is refused. Its message must be short and name one of the files."""
    try:
        action()
    except InputError as error:
        assert len(str(error)) < 1000 and any(file in str(error) for file in files), str(error)
        return True
    return False


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_fuzzed_dictionaries(kind):
    rng, (frames, options) = random.Random(kind), tables_with(kind, rows=100, names="a")
    content, text, refused = drafted(frames["a"], **options), STUDY.read_text(), 0

    def summarise():
        shutil.rmtree("state", ignore_errors=True)
        fedsweep.summary("draft.csv", STUDY, "a", accept_weaker_privacy=True)

    for round in range(ROUNDS):
        changed = (
            yaml.safe_dump(mutated(content, rng), sort_keys=False).encode()
            if round % 3
            else garbled(text, rng)
        )
        STUDY.write_bytes(changed)
        refused += refusal(summarise, "study.yaml", "draft.csv")
    assert refused > ROUNDS / 2


@pytest.mark.slow
@pytest.mark.parametrize("privacy", [{}, "none"])
@pytest.mark.parametrize("kind", KINDS)
def test_fuzzed_summaries(kind, privacy):
    rng, (frames, options) = random.Random(kind), tables_with(kind, names="ab")
    drafted(frames["a"], **options)
    edit_dictionary(privacy=privacy)
    files = [summarised(n, frame, accept_weaker_privacy=True) for n, frame in frames.items()]
    text, refused = files[1].read_text(), 0

    def change(content):
        changed = json.loads(json.dumps(mutated(content, rng)))
        content.clear()
        content.update(changed)

    def value():
        statement = fedsweep.value(files, budget=100, keep_columns="*")
        json.dumps(statement, allow_nan=False)

    for round in range(ROUNDS):
        files[1].write_text(text)
        if round % 4:
            rewritten(files[1], change)
        else:
            files[1].write_bytes(garbled(text, rng))
        refused += refusal(value, "b.json")
    assert refused > ROUNDS / 2
