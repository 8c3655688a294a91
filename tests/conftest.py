import gc
import os
import signal

import pytest
from httpx._config import DEFAULT_TIMEOUT_CONFIG
from hypothesis import HealthCheck, settings

from render_serve import Renderer
from tests.support.data import GRANITE, SMOL, model_folder
from tests.support.fleet import Fleet

# Test processes run side by side, and spinning thread pools would starve each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# httpx waits 5 s unless told otherwise, which would time every call on a busy machine.
DEFAULT_TIMEOUT_CONFIG.read = 60
# A shell's background job ignores SIGINT, and so would the servers that tests interrupt.
if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


def pytest_collection_finish():
    # As the servers do. With torch and transformers imported, a collection takes half a second.
    gc.freeze()


@pytest.fixture(scope="session")
def smol():
    return Renderer.from_pretrained(model_folder(SMOL))


@pytest.fixture(scope="session")
def granite():
    return Renderer.from_pretrained(model_folder(GRANITE))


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
