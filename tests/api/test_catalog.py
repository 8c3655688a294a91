import random

import pytest

from render_serve.api.catalog import Catalog
from render_serve.api.shares import Shares
from render_serve.pipeline.model import ModelIdentity
from render_serve.protocol.errors import NotFound, Overloaded


def adapter(name, parent="a"):
    return ModelIdentity((name,), None, parent=parent)


def test_a_look_up_agrees_with_a_search_of_the_list_as_it_changes():
    rng, models = random.Random(0), [ModelIdentity(("a",), None), ModelIdentity(("b",), None)]
    catalog, names = Catalog(models), list("stuvwxyz")
    for _ in range(300):
        alias, *loaded = rng.sample(names, rng.randint(1, 6))
        first = ModelIdentity(("a", alias), None)
        models[:] = [first, models[1], *(adapter(name, rng.choice("ab")) for name in loaded)]
        for name in rng.choices([*names, "a", "b"], k=4):
            assert catalog.get(name) is next((m for m in models if name in m.names), None)


@pytest.mark.parametrize("names", [("a", "a:7b"), ("a:7b", "a")])
def test_an_adapter_belongs_to_the_longest_name_before_a_colon(names):
    catalog = Catalog([ModelIdentity((name,), None) for name in names])
    for base in names:
        found = catalog.select(f"{base}:x", None, any_name=False, any_adapter=True)
        assert (found.base, found.adapter) == (base, "x")


def test_thousands_of_adapters_are_not_searched_and_not_listed_in_an_error():
    class Names(tuple):
        reads = 0

        def __contains__(self, name):
            Names.reads += 1
            return super().__contains__(name)

        def __iter__(self):
            Names.reads += 1
            return super().__iter__()

    adapters = (ModelIdentity(Names([f"lora-{i}"]), None, parent="a") for i in range(3000))
    catalog = Catalog([ModelIdentity(("a",), None), *adapters])
    catalog.get("a")
    Names.reads = 0
    assert catalog.get("lora-2999").parent == "a"
    with pytest.raises(NotFound, match=r"use a, lora-0, .* or another from /v1/models") as caught:
        catalog.select("x" * 10_000, None, any_name=False, any_adapter=False)
    assert Names.reads < 20
    assert len(caught.value.message) < 300


def test_a_model_always_has_its_reserved_places_and_the_total_holds():
    rng, shares, held = random.Random(0), Shares(24, 3), []
    most = 0
    for _ in range(3000):
        if held and rng.random() < 0.35:
            shares.release(held.pop(rng.randrange(len(held))))
            continue
        model = rng.choice("aaaaaaaaaaaabc")
        beyond = sum(max(held.count(name) - 4, 0) for name in "abc")
        if held.count(model) >= 4 and beyond == 12:
            with pytest.raises(Overloaded, match="--max-requests"):
                shares.take(model)
        else:
            shares.take(model)
            held.append(model)
        most = max(most, held.count("a"))
        assert len(held) <= 24
    assert most == 16
