"""Output must not change unless a version in the fingerprint does.

After raising `RULES_VERSION` or an extension's `version`, or adding a probe, record the new cases:
    python -m tests.render.test_rules_golden
That never replaces a recorded value.
"""

import json
import tempfile
from pathlib import Path

import pytest

from render_serve.fingerprint.canonical import hash_value
from render_serve.protocol.errors import RenderError
from render_serve.render.adapt.rules import RULES_VERSION
from render_serve.render.formats.registry import DeepSeekV4, DeepSeekV32, Harmony, KimiK3
from render_serve.render.model_files import load_model_files
from render_serve.render.options import RenderOptions
from render_serve.render.probes.fixed import FIXED_PROBES, PROBE_DATE
from render_serve.render.probes.running import body_ids
from render_serve.render.probes.wider import comparison_probes
from render_serve.render.renderer import Renderer
from tests.support.toy_model import FULL, PARTS, SPECIAL, STRICT, write_toy_model

GOLDEN = Path(__file__).with_name("rules_golden.json")
PROBES = {probe.name: probe for probe in (*FIXED_PROBES, *comparison_probes(SPECIAL))}
FORMATS = [kind.name for kind in (DeepSeekV32, DeepSeekV4, KimiK3, Harmony)]
CASES = {
    "full": (FULL, {}),
    "strict": (STRICT, {}),
    "parts": (PARTS, {}),
    "full like vllm": (FULL, {"match": "vllm"}),
    "parts like vllm": (PARTS, {"match": "vllm"}),
    **{name: (None, {"prompt_format": name}) for name in FORMATS},
}


def observe(case, folder):
    """The case's key, which holds the versions, and a hash of each probe's IDs."""
    template, settings = CASES[case]
    write_toy_model(folder, template or (FULL if case == KimiK3.name else None))
    if case == Harmony.name:
        (folder / "tokenizer.json").unlink()  # It brings its own.
        (folder / "tokenizer_config.json").unlink()
    options = RenderOptions(encoder="tokenizers", **settings)
    object.__setattr__(options, "tokenizer_loader", "file")  # The loader is not under test.
    renderer = Renderer(load_model_files(str(folder)), options)
    hashes = {}
    for name, probe in PROBES.items():
        try:
            hashes[name] = hash_value(body_ids(renderer, probe.path, probe.body, PROBE_DATE))[:8]
        except RenderError:
            hashes[name] = "refused"
    return f"{case}, rules {RULES_VERSION}, format {renderer.extension.version}", hashes


@pytest.mark.parametrize(
    "case", [pytest.param(c, marks=[pytest.mark.slow] * (c == Harmony.name)) for c in CASES]
)
def test_output_changes_only_with_a_version(case, tmp_path):
    key, hashes = observe(case, tmp_path)
    recorded = json.loads(GOLDEN.read_text()).get(key, {})
    assert hashes.keys() <= recorded.keys(), f"not recorded yet. {__doc__}"
    changed = [name for name in hashes if hashes[name] != recorded[name]]
    assert not changed, f"these probes' IDs changed, and no version did. {__doc__}"


if __name__ == "__main__":
    old = json.loads(GOLDEN.read_text()) if GOLDEN.exists() else {}
    with tempfile.TemporaryDirectory() as scratch:
        seen = dict(observe(case, Path(scratch)) for case in CASES)
    merged = {key: hashes | old.get(key, {}) for key, hashes in seen.items()}
    GOLDEN.write_text(json.dumps(merged, indent=1) + "\n")
