"""Arguments that are keys and bare values between tags."""

from collections.abc import Sequence

from render_serve.reply.grammars.nodes import Free, Node, Pattern, either, row
from render_serve.reply.grammars.shapes import Branch, Member, Shapes, in_order, none_of
from render_serve.reply.grammars.spelling import Spelling
from render_serve.reply.parsing.syntax import Tags


class TaggedArguments:
    def __init__(self, tags: Tags, after: str, spelling: Spelling) -> None:
        """`after` is the text that follows a call's arguments."""
        self._tags, self._spelling = tags, spelling
        self._key = spelling.loose(tags.key)
        self._between = row(*spelling.loose(tags.between))
        stops = {text[0] for text in tags.values.values() if text}
        self._any_name = Pattern(none_of({*stops, "<", "\n"}) + "+")
        closer = tags.end.strip()
        before, _, behind = tags.end.partition(closer) if closer else ("", "", "")
        self._end = (*spelling.exact(before + closer or tags.end), *spelling.loose(behind))
        # A string may hold its own closing tag, if no structure follows that.
        follows = {text.lstrip()[:1] for text in (tags.between + tags.key, after)}
        resume = Pattern(r"[ \n]{0,2}" + none_of({*follows, " ", "\n"})) if all(follows) else None
        exit_ = (spelling.exact(closer or tags.end), row(*spelling.loose(behind)))
        self._string = Free((exit_,), resume=resume if closer else None)

    def of(self, branches: Sequence[Branch], shapes: Shapes) -> Node:
        return either(self._object(branch, shapes) for branch in branches)

    def _object(self, branch: Branch, shapes: Shapes) -> Node:
        def pair(member: Member) -> Node:
            return self._pair(member.name, shapes.branches(member.schema), shapes)

        members, others = shapes.members(branch)
        other = None
        if others is not False:
            other = self._pair(self._any_name, shapes.branches(others), shapes)
        return in_order(members, pair, other, self._between)

    def _pair(self, name: Node, branches: Sequence[Branch], shapes: Shapes) -> Node:
        openers, ways = self._tags.values, []
        has_text = any(b.kind == "string" and "enum" not in b.schema for b in branches)
        for branch in branches:
            opener = openers[branch.kind]
            if branch.kind == "string" and "enum" not in branch.schema:
                shapes.lost |= branch.keywords()
                value: Node = self._string
            elif has_text and opener == openers["string"]:
                # Free text covers it, and only the parser will tell the two apart.
                shapes.lost |= set() if branch.kind == "string" else branch.keywords()
                continue
            elif branch.kind == "string":
                value = row(either(branch.schema["enum"]), *self._end)
            else:
                value = row(shapes.value(branch), *self._end)
            tag = opener.rstrip()  # What follows the tag belongs to the value if it is not exact.
            ways.append(
                row(*self._key, name, *self._spelling.loose(tag), opener[len(tag) :], value)
            )
        return either(ways)
