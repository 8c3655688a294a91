import copy
import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from render_serve.fingerprint.differences import explain
from render_serve.fingerprint.manifest import Manifest, ManifestError

# Written by the first release. Never regenerate it: it stands for the files that users keep.
STORED = Path(__file__).parent / "data" / "manifest-format-1.json"
STORED_DIGEST = "7d30d63f0513e4584ccc0857079cc013d9a10f7121b630a1f6001fedf5b45bf3"


@pytest.fixture
def stored():
    return json.loads(STORED.read_bytes())


def test_a_manifest_from_the_first_release_opens(stored):
    manifest = Manifest.from_file(STORED)
    assert manifest.digest == STORED_DIGEST
    assert manifest.accepts(STORED_DIGEST)
    assert manifest.escapes
    assert manifest.vocabulary == stored["parts"]["vocabulary"]["hash"]
    assert manifest.to_json(samples=True) == stored


def test_it_survives_other_tools(stored, tmp_path):
    path = tmp_path / "reformatted.json"
    path.write_text(json.dumps(stored, sort_keys=True, indent=8), encoding="utf-16")
    assert Manifest.from_file(path).digest == STORED_DIGEST
    assert Manifest.from_json({"render_fingerprint": stored}).digest == STORED_DIGEST


def test_later_additions_within_the_format_are_read(stored):
    later = Manifest({**Manifest.from_json(stored).parts, "audio": {"rate": "16000"}}).to_json()
    later |= {"signature": "x", "info": {"build": {"nested": 1}}}
    difference = explain(Manifest.from_json(stored), Manifest.from_json(later))
    assert [part.name for part in difference.parts] == ["audio"]


def test_samples_stay_out_of_server_info(stored):
    assert "samples" not in Manifest.from_json(stored).to_json()


def test_an_incomplete_manifest_matches_nothing(stored):
    whole = Manifest.from_json(stored)
    partial = Manifest.from_json(Manifest(whole.parts, complete=False).to_json())
    assert partial.digest != whole.digest
    assert not partial.matches(partial)
    assert not partial.accepts(partial.digest)
    assert not whole.matches(partial)
    assert not explain(partial, partial).equal


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (lambda m: m.update(version=2), "format 2, and this release reads up to 1: upgrade"),
        (lambda m: m.update(version=True), "no valid format version"),
        (lambda m: m.update(digest="0" * 64), "do not match its digest"),
        (lambda m: m.update(complete=False), "do not match its digest"),
        (lambda m: m.update(parts=[]), "damaged: Expected `object`"),
        (lambda m: m["parts"].pop("templates"), "do not match its digest"),
        (lambda m: m["parts"].pop("vocabulary"), "no vocabulary part"),
        (lambda m: m["parts"]["options"]["facts"].update(match="vllm"), "'options' does not match"),
        (lambda m: m["samples"]["ids"]["digits"].append(1), "sample 'digits' does not match"),
        (lambda m: m.clear(), "is not a render fingerprint"),
    ],
)
def test_damage_is_named(stored, damage, complaint):
    damage(stored)
    with pytest.raises(ManifestError, match=f"^old.json .*{complaint}"):
        Manifest.from_json(stored, "old.json")


@pytest.mark.parametrize("content", [b"", b'{"version": 1, "dig', b"\xff\x00\xfe", b"[" * 100_000])
def test_a_broken_file_is_one_line(tmp_path, content):
    (tmp_path / "m.json").write_bytes(content)
    with pytest.raises(ManifestError, match=r"^[^\n]*m\.json is damaged[^\n]*$"):
        Manifest.from_file(tmp_path / "m.json")


ODD = st.sampled_from([None, True, -1, 1.5, "", "a\nb", "\ud800", [], [1], {}, {"\ud800\n": {}}])
PLACES = st.sampled_from(
    [
        *(("version",), ("digest",), ("complete",), ("parts",), ("info",), ("samples",)),
        *(("parts", "kwargs"), ("parts", "kwargs", "facts"), ("parts", "kwargs", "facts", "x")),
        *(("info", "model"), ("samples", "ids", "digits"), ("samples", "pieces", "x")),
    ]
)


@given(PLACES, ODD)
def test_any_damage_is_refused_or_harmless(place, value):
    damaged = node = copy.deepcopy(json.loads(STORED.read_bytes()))
    for key in place[:-1]:
        node = node[key]
    node[place[-1]] = value
    try:
        outcome = Manifest.from_json(damaged).digest
    except ManifestError as error:
        outcome = len(str(error).splitlines())
    assert outcome in (STORED_DIGEST, 1)
