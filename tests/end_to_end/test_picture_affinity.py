"""SmolVLM on the real vLLM and on our worker: a next turn goes to the one that has its picture."""

import pytest

from tests.backends.test_vllm_images import PATIENT, QUESTION, UNSPLIT
from tests.backends.test_vllm_server import SCALE_OUT, routed
from tests.support.data import model_folder
from tests.support.pictures import SMOLVLM, picture, user
from tests.support.processes import Server, wait_until
from tests.support.stock_servers import vllm_serve

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

MORE = {"role": "assistant", "content": "A colour."}, user("Which?")


def test_a_router_that_never_saw_the_pictures_finds_them_by_events():
    folder, flags = model_folder(SMOLVLM, weights=True), [*UNSPLIT, PATIENT]
    small = ("--served-model-name=m", "--max-model-len=768", "--threads=1")
    with (
        vllm_serve(folder, *SCALE_OUT, *UNSPLIT) as vllm,
        Server("worker", folder, *UNSPLIT, *small) as ours,
    ):
        homes = {"red": vllm, "blue": ours.wait("/ready").url}
        for colour, url in homes.items():
            with routed(folder, url, flags=flags) as front:
                usage = front.chat(messages=[user(picture(colour), QUESTION)], max_tokens=1).usage
        whole = usage.prompt_tokens // 16 * 16
        with routed(folder, *homes.values(), flags=flags) as front:
            wait_until(lambda: all(row["cache"]["blocks"] >= whole // 16 for row in front.rows()))

            def next_turn(colour):
                """The worker, and the cached tokens as foreseen and as reported."""
                before, messages = front.kv_tokens("predicted"), [user(picture(colour), QUESTION)]
                usage = front.chat(messages=[*messages, *MORE], max_tokens=1).usage
                cached = usage.prompt_tokens_details.cached_tokens
                foreseen = front.kv_tokens("predicted") - before
                return front.headers["x-render-worker"], foreseen, cached

            # A tie would go to the first worker, and then to each in turn.
            for colour in ("blue", "red"):
                assert next_turn(colour) == (homes[colour], whole, whole)
            assert next_turn("red")[0] == homes["red"]
            assert next_turn("green")[1:] == (0, 0)
