"""Ends a loop once it has found what it looks for.

Templates are written for a Jinja without `break`. They set a flag instead and run on to the end,
which takes a step for each message, or for each pair of them.
"""

from jinja2 import nodes


def add_early_exits(tree: nodes.Template) -> None:
    """Changes `tree`, but not what it writes."""
    for loop in list(tree.find_all(nodes.For)):
        if (idle := _idle_when(loop)) is not None:
            leave = nodes.If(idle, [nodes.Break()], [], [])
            loop.body.append(leave.set_lineno(loop.lineno).set_environment(loop.environment))  # type: ignore[arg-type]


def _idle_when(loop: nodes.For) -> nodes.Expr | None:
    """A test that, once it holds, leaves every later step with nothing to do."""
    match loop:
        case nodes.For(
            target=nodes.Name(),
            iter=nodes.Getitem(arg=nodes.Slice()) | nodes.Call(node=nodes.Name(name="range")),
            body=[*sums, nodes.If() as branch],
            else_=[],
            test=None,
            recursive=False,
        ):
            local = {n.name for n in loop.find_all(nodes.Name) if n.ctx != "load"} | {"loop"}
        case _:
            return None
    if not all(_is_sum(statement, local) for statement in sums):
        return None
    test, idle = branch.test, True
    if branch.body:
        if branch.elif_ or branch.else_:
            return None
        while isinstance(test, nodes.And):
            test = test.left
        idle = False
    if isinstance(test, nodes.Not):
        test, idle = test.node, not idle
    match test:
        case nodes.Getattr(node=nodes.Name(name=name), attr=attribute) if name not in local:
            flag = nodes.Getattr(nodes.Name(name, "load"), attribute, "load")
            return flag if idle else nodes.Not(flag)
    return None


def _is_sum(node: nodes.Node, local: set[str]) -> bool:
    """Whether this only works out a position, which cannot fail at one step and not the first."""
    match node:
        case nodes.Assign(target=nodes.Name(), node=value):
            return _is_sum(value, local)
        case nodes.Add(left=left, right=right) | nodes.Sub(left=left, right=right):
            return _is_sum(left, local) and _is_sum(right, local)
        case nodes.Filter(name="length", node=nodes.Name(name=name), args=[], kwargs=[]):
            return name not in local
        case nodes.Getattr(node=nodes.Name(name="loop"), attr="index0" | "index"):
            return True
    return isinstance(node, nodes.Const) and type(node.value) is int
