"""Finds all that a step of a template's outer loops can read, apart from its own item.

Jinja forgets a loop's variables after each step, so only a namespace carries anything on. The
rest comes from outside the loop. Two uses of an outer value matter only up to a point, which is
why a longer conversation need not change an earlier step: `messages[i]` reads no later message,
and `i > ns.last_query` has one answer for every `last_query` above `i`.
"""

from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple, TypeAlias

from jinja2 import nodes

from render_serve.render.templates.environment import LOOP_ATTRIBUTES

Use: TypeAlias = Literal["whole", "number", "list"]

_FROM_THE_END = frozenset({"length", "revindex", "revindex0"})
_ORDERINGS = frozenset({"eq", "ne", "lt", "lteq", "gt", "gteq"})


class Input(NamedTuple):
    name: str
    attribute: str | None = None


class Watch(NamedTuple):
    """An expression whose value says how far an input is read."""

    input: Input
    offset: int | None  # None for an index. For a comparison, what is added to the input.
    counts: bool = False  # The expression is a `range` up to the input.


class LoopPlan(NamedTuple):
    names: list[str]  # The outer variables.
    uses: dict[Input, Use]
    written: dict[str, set[str]]  # The attributes that it sets, by namespace.
    macros: set[str]  # Those of `names` whose own inputs are among `uses`.
    watches: dict[int, Watch]  # By the expression's `id`.


def plan_loops(tree: nodes.Template) -> dict[int, LoopPlan]:
    """A plan for each loop that can be resumed, by its `id`. `tree` must change no list."""
    if any(map(_rules_out_plans, tree.find_all(nodes.Node))):
        return {}
    outer = list(_outer(tree.body))
    macros: dict[str, list[nodes.Macro]] = {}
    for node in outer:
        if isinstance(node, nodes.Macro):
            macros.setdefault(node.name, []).append(node)
    for macro in tree.find_all(nodes.Macro):
        if not any(macro is node for node in macros.get(macro.name, ())):
            macros.pop(macro.name, None)
    return {
        id(node): _Reading(node, macros).plan()
        for node in outer
        if isinstance(node, nodes.For) and _looks_one_ahead(node)
    }


def outer_tojson(tree: nodes.Template) -> Iterator[nodes.Filter]:
    """The calls that no loop repeats. They write the tools, which stay from turn to turn."""
    for node in _outer(tree.body):
        if isinstance(node, nodes.Output | nodes.Assign):
            yield from (call for call in node.find_all(nodes.Filter) if call.name == "tojson")


def _rules_out_plans(node: nodes.Node) -> bool:
    """A block reads any variable. `sameas` tells equal values apart, which inputs do not."""
    match node:
        case nodes.Test(name="sameas", args=[nodes.Const()]):
            return False
        case nodes.Test(name="sameas") | nodes.Const(value="sameas"):
            return True
    return isinstance(node, nodes.Block | nodes.Extends)


def _outer(body: list[nodes.Node]) -> Iterator[nodes.Node]:
    """The statements that run in the template's own scope, and write straight to its output."""
    for node in body:
        if isinstance(node, nodes.If):
            yield from _outer([*node.body, *node.elif_, *node.else_])
        else:
            yield node


def _looks_one_ahead(loop: nodes.For) -> bool:
    """Whether `loop` tells a step of no item past the next one."""
    names = sum(node.name == "loop" for node in loop.find_all(nodes.Name))
    read = [n.attr for n in loop.find_all(nodes.Getattr) if _input(n.node) == Input("loop")]
    plain = names == len(read) and set(read) <= LOOP_ATTRIBUTES - _FROM_THE_END
    runs_back = isinstance(loop.iter, nodes.Getitem) and getattr(loop.iter.arg, "step", None)
    return plain and not (loop.test or loop.else_ or loop.recursive or runs_back)


def _input(node: nodes.Node) -> Input | None:
    match node:
        case nodes.Name(name=name):
            return Input(name)
        case nodes.Getattr(node=nodes.Name(name=name), attr=attribute):
            return Input(name, attribute)
    return None


def _names(node: nodes.Node) -> set[str]:
    return {n.name for n in (node, *node.find_all(nodes.Name)) if isinstance(n, nodes.Name)}


class _Reading:
    """Errs towards more inputs: a name that only a branch sets may still come from outside."""

    def __init__(self, loop: nodes.For, macros: dict[str, list[nodes.Macro]]) -> None:
        self._macros, self._called = macros, set[str]()
        self._uses: dict[Input, Use] = {}
        self._written: dict[str, set[str]] = {}
        self._watches: dict[int, Watch] = {}
        self._local = {n.name for n in loop.find_all(nodes.Name) if n.ctx != "load"} | {"loop"}
        self._read_all(loop.body, {"loop", *_names(loop.target)}, watched=True)

    def plan(self) -> LoopPlan:
        written = set[str]().union(*self._written.values())
        uses = {i: "whole" if i.attribute in written else use for i, use in self._uses.items()}
        watches = {at: w for at, w in self._watches.items() if uses[w.input] != "whole"}
        names = list(dict.fromkeys(name for name, _ in uses))
        return LoopPlan(names, uses, self._written, self._called, watches)

    def _use(self, found: Input, use: Use, own: set[str]) -> None:
        if found.name in own:
            return
        self._uses[found] = use if self._uses.get(found, use) == use else "whole"
        if found.name in self._macros and found.name not in self._called:
            self._called.add(found.name)
            for macro in self._macros[found.name]:
                self._read_all(macro.defaults, set(), watched=False)
                self._read_all(macro.body, {arg.name for arg in macro.args}, watched=False)

    def _read_all(self, body: Iterable[nodes.Node], own: set[str], watched: bool) -> None:
        """`own` names are sure to have been set here. A macro also runs outside the loop."""
        for node in body:
            self._read(node, own, watched)
            if isinstance(node, nodes.Assign):
                own = own | _names(node.target)

    def _read(self, node: nodes.Node, own: set[str], watched: bool) -> None:
        if isinstance(node, nodes.NSRef):
            if node.name not in own:
                self._written.setdefault(node.name, set()).add(node.attr)
            self._use(Input(node.name, node.attr), "whole", own)
        elif found := _input(node):
            if getattr(node, "ctx", None) == "load":
                self._use(found, "whole", own)
        elif watched and (partial := self._partial_use(node)):
            watch, use, expression = partial
            self._use(watch.input, use, own)
            self._watches[id(expression)] = watch
            self._read(expression, own, watched)
        elif isinstance(node, nodes.For):
            head: Iterable[nodes.Node] = [node.iter]
            if watched and (counted := self._count_up(node.iter)):
                watch, use, head = counted
                self._use(watch.input, use, own)
                self._watches[id(node.iter)] = watch._replace(counts=True)
            self._read_all((*head, *node.iter_child_nodes(only=("test", "else_"))), own, watched)
            self._read_all(node.body, own | {"loop", *_names(node.target)}, watched)
        else:
            for field in node.fields:
                children = node.iter_child_nodes(only=(field,))
                self._read_all(children, own, watched and not isinstance(node, nodes.Macro))

    def _partial_use(self, node: nodes.Node) -> tuple[Watch, Use, nodes.Node] | None:
        match node:
            case nodes.Getitem(node=owner, arg=index) if not isinstance(index, nodes.Slice):
                is_key = isinstance(index, nodes.Const) and not isinstance(index.value, int)
                if not is_key and (found := self._outer_input(owner)):
                    return Watch(found, None), "list", index
            case nodes.Compare(expr=left, ops=[nodes.Operand(op=op, expr=right)]):
                for limit, other in ((right, left), (left, right)) if op in _ORDERINGS else ():
                    if found_limit := self._limit(limit):
                        return *found_limit, other
        return None

    def _count_up(self, node: nodes.Node) -> tuple[Watch, Use, list[nodes.Expr]] | None:
        """A loop over `range(start, limit)` compares each number that it takes with the limit."""
        match node:
            case nodes.Call(node=nodes.Name(name="range") as name, args=[start, limit]):
                if not (node.kwargs or node.dyn_args or node.dyn_kwargs) and (
                    found := self._limit(limit)
                ):
                    return (
                        None
                        if "range" in {*self._local, *self._macros}
                        else (*found, [name, start])
                    )
        return None

    def _limit(self, node: nodes.Node, offset: int = 0) -> tuple[Watch, Use] | None:
        """For `n`, `ns.n` or `items|length`, with a whole number added or taken away."""
        match node:
            case nodes.Add(left=left, right=nodes.Const(value=int(value))):
                return self._limit(left, offset + value)
            case nodes.Sub(left=left, right=nodes.Const(value=int(value))):
                return self._limit(left, offset - value)
            case nodes.Filter(name="length" | "count", node=nodes.Node() as inner, args=[]):
                found = self._outer_input(inner)
                return (Watch(found, offset), "list") if found else None
        found = self._outer_input(node)
        return (Watch(found, offset), "number") if found else None

    def _outer_input(self, node: nodes.Node) -> Input | None:
        found = _input(node)
        return None if found is None or found.name in self._local else found
