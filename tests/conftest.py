import os

import pytest
from hypothesis import HealthCheck, settings

from render_serve import Renderer
from tests.support.data import GRANITE, SMOL, model_folder

# Test processes run side by side, and spinning thread pools would starve each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def smol():
    return Renderer.from_pretrained(model_folder(SMOL))


@pytest.fixture(scope="session")
def granite():
    return Renderer.from_pretrained(model_folder(GRANITE))
