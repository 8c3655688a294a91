import pytest

from render_serve import Renderer
from tests.support.data import SMOL, model_folder
from tests.support.fleet import Fleet


@pytest.fixture
async def fleet(smol):
    fleet = Fleet(smol)
    async with fleet.cleanup:
        yield fleet


@pytest.fixture(scope="session")
def odd():
    """SmolLM2 with another template."""
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
    return Renderer.from_pretrained(model_folder(SMOL), chat_template=template)


@pytest.fixture(scope="session")
def parsing():
    """SmolLM2 as stock engines render it: control-token text becomes control tokens."""
    return Renderer.from_pretrained(model_folder(SMOL), control_tokens="parse")
