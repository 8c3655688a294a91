import functools

import pytest

from tests.support.chat_templates import TEMPLATES
from tests.support.chats import load, write_model
from tests.support.data import shared


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def render(tiny_folder):
    """Renders messages with one of our templates, given by name, or with a template's text."""

    @functools.cache
    def renderer(template, **options):
        return load(tiny_folder, TEMPLATES.get(template, template), **options)

    def render(template, *messages, options=None, **body):
        return renderer(template, **options or {}).render({"messages": list(messages), **body})

    render.renderer = renderer
    return render


@pytest.fixture(scope="session")
def published(render):
    """The renderer for one of other projects' templates. Skips the test where it is absent."""
    return lambda name: render.renderer(shared(f"templates/{name}").read_text())
