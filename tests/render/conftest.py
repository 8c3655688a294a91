import functools

import pytest

from tests.support.chat_templates import TEMPLATES
from tests.support.chats import load, write_model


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
