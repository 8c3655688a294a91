from render_serve.protocol.conversation import Conversation, Message, Notices
from render_serve.render.adapt.audit import audit
from render_serve.render.adapt.traits import TemplateTraits


def test_the_search_for_texts_far_out_of_order_is_bounded():
    """Each name is found only by reading the whole prompt, which would be quadratic."""

    def warnings(count):
        messages = [Message("user", "Hi", name=f"<{i}>") for i in range(count)]
        text = "Hi" * count + " " * 1_000_000 + "".join(message.name for message in messages)
        notes = Notices()
        audit(Conversation(messages=messages), text, TemplateTraits(), notes)
        return set(notes)

    assert warnings(50) == set()
    assert warnings(20_000) == {"name_dropped"}
