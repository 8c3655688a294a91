import render_serve


def test_public_names():
    assert render_serve.__all__ == [
        "RenderError",
        "Rendered",
        "Renderer",
        "SetupError",
        "read_samples",
    ]
    assert all(getattr(render_serve, name).__name__ == name for name in render_serve.__all__)


def test_library_renders_a_chat(smol):
    out = smol.render({"messages": [{"role": "user", "content": "Hi"}]})
    assert out.text.endswith("<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n")
    assert out.token_ids[-4:] == [1, 520, 9531, 198]
    assert out.fingerprint == smol.fingerprint.digest
