import json

from render_serve.router.pool import rechecks
from tests.router.test_adapters import Vllm
from tests.support.fleet import until


async def test_an_adapter_that_loads_during_a_recheck_neither_hides_a_difference_nor_is_lost(
    fleet, monkeypatch
):
    worker, check_live = await fleet.add(Vllm), rechecks.check_live
    worker.misrender = lambda body: "private words" in json.dumps(body)

    async def after_a_load(*arguments):
        worker.adapters = ["late"]
        await until(lambda: fleet.row(worker)["adapters"])
        return await check_live(*arguments)

    monkeypatch.setattr(rechecks, "check_live", after_a_load)
    await fleet.route(worker, recheck_rate=1)
    await fleet.served_by(fleet.chat("private words"))
    await until(lambda: not fleet.row(worker)["features"]["chat"])
    assert fleet.row(worker)["adapters"] == ["late"]
