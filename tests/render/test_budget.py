import json
from unittest.mock import patch

from hypothesis import given
from hypothesis import strategies as st

from render_serve.render import budget

TEXT = st.text('"\\[{,:aé\n', max_size=6)
VALUES = st.recursive(
    st.none() | st.integers() | TEXT, lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner)
)


def plain_cost(value):
    """The same prices, from the parsed value."""
    if not isinstance(value, dict | list):
        return budget._STRING_BYTES if isinstance(value, str) else 0
    cost = budget._CONTAINER_BYTES + max(len(value) - 1, 0) * budget.VALUE_BYTES
    if isinstance(value, dict):
        cost += len(value) * (budget.VALUE_BYTES + budget._KEY_BYTES)
        value = [*value, *value.values()]
    return cost + sum(map(plain_cost, value))


@given(VALUES, st.booleans(), st.integers(1, 20))
def test_json_is_priced_by_its_structure_whatever_its_strings_hold(value, escape, step):
    data = json.dumps(value, ensure_ascii=escape).encode()
    with patch.object(budget, "_JSON_STEP", step):
        assert budget.json_cost(data) == len(data) + plain_cost(value)
