"""A search in steps finds what `re` finds in one call."""

import re
from unittest.mock import patch

from hypothesis import given
from hypothesis import strategies as st

from render_serve.render import patterns
from render_serve.render.encoding import added_tokens
from render_serve.render.encoding.added_tokens import AddedTokens, Rule

WORDS = st.lists(st.text("ab", min_size=1, max_size=6), min_size=1, max_size=4)


@given(WORDS, st.text("abc", max_size=40), st.integers(1, 7), st.integers(0, 9))
def test_steps_change_no_match(words, text, step, at):
    tokens = AddedTokens(dict.fromkeys(words, Rule(0, False, False, False)))
    pattern = tokens.pattern
    with (
        patch.object(patterns, "STEP_CHARS", step),
        patch.object(added_tokens, "_AT_ONCE_CHARS", 0),
    ):
        found = patterns.search(pattern, text, at, tokens.longest)
        assert repr(found) == repr(pattern.search(text, at))
        assert [*map(re.Match.span, tokens.matches(text))] == [
            *map(re.Match.span, pattern.finditer(text))
        ]
        assert tokens.cut(text) == pattern.split(text)
