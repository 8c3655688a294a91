"""Jinja's code generator, with budget checks and with shortcuts for plain data.

Each shortcut tests the exact type of a value, and leaves any other to the sandbox. The code that
is written keeps that value in `_v`, which is always read before anything else can set it.
"""

from typing import Any, TypeGuard

from jinja2 import nodes
from jinja2.compiler import CodeGenerator, Frame, operators
from jinja2.idtracking import VAR_LOAD_RESOLVE

from render_serve.render.templates.early_exits import add_early_exits
from render_serve.render.templates.environment import LOOP_ATTRIBUTES, MUTATORS, mutates
from render_serve.render.templates.loop_plans import LoopPlan, Watch, outer_tojson, plan_loops
from render_serve.render.templates.sandbox import KNOWN_JSON, Sandbox

_PRELUDE = """\
from time import monotonic as _clock
from render_serve.render.templates.limits import current as _current
from render_serve.render.templates.environment import Namespace, check_name as _check_name
from render_serve.render.templates.environment import ListLoop as _ListLoop
from render_serve.render.templates.environment import start_loop as _start_loop
_absent = Undefined()"""
RUN_KEY = "the run"  # Among a template's variables, where it cannot name it.
_FEW_ITEMS = 4  # A loop over no more is quicker to repeat than to resume.

# Methods that change nothing, and build nothing much larger than their owner.
_METHODS = {
    **dict.fromkeys(("startswith", "endswith", "strip", "lstrip", "rstrip", "split"), "str"),
    **dict.fromkeys(("get", "items", "keys", "values"), "dict"),
}
_TESTS = {
    "defined": "(not isinstance({}, Undefined))",
    "undefined": "isinstance({}, Undefined)",
    "string": "isinstance({}, str)",
    "none": "({} is None)",
    "true": "({} is True)",
    "false": "({} is False)",
}
_TERMS_PER_CHECK = 8


class Compiler(CodeGenerator):
    def __init__(self, environment: Sandbox, tree: nodes.Template) -> None:
        """`tree` is changed. The optimiser is off: it would run expressions with no budget."""
        super().__init__(environment, None, None, optimized=False)
        add_early_exits(tree)
        self.variables: set[str] = set()
        self._namespaces = {
            node.target.name
            for node in tree.find_all(nodes.Assign)
            if isinstance(node.target, nodes.Name)
            and isinstance(node.node, nodes.Call)
            and _is_name(node.node.node, "namespace")
        }
        loops = sum(node.name == "loop" for node in tree.find_all(nodes.Name))
        read = sum(_is_name(node.node, "loop") for node in tree.find_all(nodes.Getattr))
        self._plain_loops = loops == read and not mutates(tree)
        # What stands for an absent key in expressions that are only tested. No error can name it.
        self._if_absent: dict[int, str] = {}
        self._has_blocks = tree.find(nodes.Block) is not None
        self._planned = plan_loops(tree) if self._plain_loops else {}
        for call in outer_tojson(tree) if self._plain_loops else ():
            call.name = KNOWN_JSON
        self.plans: list[LoopPlan] = []
        self._watches: dict[int, Watch] = {}
        for loop in tree.find_all(nodes.For):
            if loop.test is not None:
                loop.test = nodes.And(nodes.EnvironmentAttribute("in_time"), loop.test)
                loop.test.set_lineno(loop.lineno)

    def _emit(self, pattern: str, node: nodes.Node, frame: Frame) -> None:
        """Writes `pattern`, with the code for `node` in the place of its first `{}`."""
        before, after = pattern.split("{}", 1)
        self.write(before)
        self.visit(node, frame)
        self.write(after)

    def _shortcut(self, quick: str, test: str, slow: str, node: nodes.Node, frame: Frame) -> None:
        self.write(f"({quick} if type(_v := ")
        self.visit(node, frame)
        self.write(f") is {test} else {slow})")

    def _mark_tested(self, node: nodes.Node, if_absent: str) -> None:
        self._if_absent[id(node)] = if_absent
        if isinstance(node, nodes.And | nodes.Or):
            self._mark_tested(node.left, if_absent)
            self._mark_tested(node.right, if_absent)

    def write_commons(self) -> None:
        super().write_commons()
        self.writeline("_budget = _current.get()")
        self.writeline("_next_check, _unchecked = _budget.next_check, _budget.unchecked_chars")
        self.writeline("_keep, concat = _budget.keep, _budget.concat")
        self.writeline("str_join, markup_join = _budget.str_join, _budget.markup_join")
        if not self._has_blocks:  # Only a block can see the template's own variables by name.
            self.writeline("resolve = context.parent.__getitem__")
        if self._plain_loops:
            self.writeline("LoopContext = _start_loop")

    def visit_Template(self, node: nodes.Template, frame: Frame | None = None) -> None:
        super().visit_Template(node, frame)
        self.writeline(_PRELUDE)

    def enter_frame(self, frame: Frame) -> None:
        super().enter_frame(frame)
        for action, name in frame.symbols.loads.values():
            if action == VAR_LOAD_RESOLVE and name and name not in self.environment.globals:
                self.variables.add(name)
        if frame.loop_frame:
            self.writeline("if _clock() > _next_check: _budget.check_time()")

    def pop_assign_tracking(self, frame: Frame) -> None:
        if frame.loop_frame:  # Jinja copies these for callables that take the context. None does.
            self._assign_stack.pop()
        else:
            super().pop_assign_tracking(frame)

    def start_write(self, frame: Frame, node: nodes.Node | None = None) -> None:
        self.writeline("yield (" if frame.buffer is None else f"{frame.buffer}.append(_keep(", node)

    def end_write(self, frame: Frame) -> None:
        self.write(")" if frame.buffer is None else "))")

    def visit_Output(self, node: nodes.Output, frame: Frame) -> None:
        for child in node.nodes:
            self.start_write(frame, child)
            if frame.eval_ctx.volatile or frame.eval_ctx.autoescape:
                convert = "(escape if context.eval_ctx.autoescape else str)"
                convert = convert if frame.eval_ctx.volatile else "escape"
                self._emit(convert + "(_budget.printable({}))", child, frame)
            elif isinstance(child, nodes.TemplateData) or _is_const(child, str):
                self.visit(child, frame)
            else:
                self._shortcut("_v", "str", "_budget.text(_v)", child, frame)
            self.end_write(frame)

    def visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> Any:
        if (watch := self._watches.get(id(node))) is None:
            return super().visit(node, *args, **kwargs)
        self.write("_count(" if watch.counts else "_watch(")
        super().visit(node, *args, **kwargs)
        return self.write(f", {list(self.plans[-1].uses).index(watch.input)}, {watch.offset})")

    def visit_For(self, node: nodes.For, frame: Frame) -> None:
        if (plan := self._planned.get(id(node))) is not None:
            items = self.temporary_identifier()
            self.writeline(f"_run = context.parent[{RUN_KEY!r}]", node)
            self.writeline("_watch = _count = lambda value, *_: value")
            self.writeline(f"{items} = ")
            self.visit(node.iter, frame)
            refs = (frame.symbols.find_ref(n) or f"context.parent.get({n!r})" for n in plan.names)
            self.writeline(f"if _run and type({items}) is list and len({items}) > {_FEW_ITEMS}:")
            self.indent()
            self.writeline(f"{items} = _run.loop({len(self.plans)}, {items}, [{', '.join(refs)}])")
            self.writeline(f"_watch, _count = {items}.watch, {items}.count_up")
            self.outdent()
            self.plans.append(plan)
            self._watches = plan.watches
            node.iter = object.__new__(nodes.InternalName)  # As Jinja's parser makes one.
            nodes.Node.__init__(node.iter, items)
        super().visit_For(node, frame)

    def visit_If(self, node: nodes.If, frame: Frame) -> None:
        for branch in (node, *node.elif_):
            self._mark_tested(branch.test, "None")
        super().visit_If(node, frame)

    def visit_Not(self, node: nodes.UnaryExpr, frame: Frame) -> None:
        self._mark_tested(node.node, "None")
        self._emit("(not {})", node.node, frame)

    def visit_Compare(self, node: nodes.Compare, frame: Frame) -> None:
        if all(operators[op.op] in ("==", "!=", "in", "not in") for op in node.ops):
            self._mark_tested(node.expr, "_absent")
        super().visit_Compare(node, frame)

    def visit_Test(self, node: nodes.Test, frame: Frame) -> None:
        if node.name in _TESTS and _has_no_arguments(node):
            self._mark_tested(node.node, "_absent")
            pattern = _TESTS[node.name]
            # Python warns about `is` with a literal.
            self._emit(pattern.replace("({} is", "((_v := {}) is"), node.node, frame)
        else:
            super().visit_Test(node, frame)

    def visit_Filter(self, node: nodes.Filter, frame: Frame) -> None:
        quick = {"trim": "_v.strip()", "string": "_v"}.get(node.name)
        if quick and node.node is not None and _has_no_arguments(node):
            self._shortcut(quick, "str", f"{self.filters[node.name]}(_v)", node.node, frame)
        else:
            super().visit_Filter(node, frame)

    def visit_Getattr(self, node: nodes.Getattr, frame: Frame) -> None:
        name = node.attr
        slow = f"environment.getattr(_v, {name!r})"
        if _is_name(node.node, "loop") and name in LOOP_ATTRIBUTES:
            self._shortcut(f"_v.{name}", "_ListLoop", slow, node.node, frame)
        elif isinstance(node.node, nodes.Name) and node.node.name in self._namespaces:
            test = f"Namespace and {name!r} in _v._values"
            self._shortcut(f"_v._values[{name!r}]", test, slow, node.node, frame)
        elif hasattr(dict, name):
            self._emit(f"environment.getattr({{}}, {name!r})", node.node, frame)
        else:
            self._read_key(node, name, slow, frame)

    def visit_Getitem(self, node: nodes.Getitem, frame: Frame) -> None:
        key = node.arg.value if isinstance(node.arg, nodes.Const) else None
        if isinstance(key, str) and not hasattr(dict, key):
            self._read_key(node, key, f"environment.getitem(_v, {key!r})", frame)
        elif isinstance(node.arg, nodes.Slice) and node.find(nodes.Name) is None:
            # Jinja's optimiser takes a constant's slice this way, so `none[1:]` is undefined.
            self._emit("environment.getitem({}, slice(", node.node, frame)
            for bound in (node.arg.start, node.arg.stop, node.arg.step):
                self._emit("{}, ", bound or nodes.Const(None), frame)
            self.write("))")
        else:
            super().visit_Getitem(node, frame)

    def _read_key(
        self, node: nodes.Getattr | nodes.Getitem, key: str, slow: str, frame: Frame
    ) -> None:
        if default := self._if_absent.get(id(node)):
            self._shortcut(f"_v.get({key!r}, {default})", "dict", slow, node.node, frame)
        else:
            self._shortcut(f"_v[{key!r}]", f"dict and {key!r} in _v", slow, node.node, frame)

    def visit_NSRef(self, node: nodes.NSRef, frame: Frame) -> None:
        # Jinja writes `name[attr]`, by which a `{% set %}` block could change the caller's dict.
        key = f"_check_name({node.attr!r})" if node.attr.startswith("_") else repr(node.attr)
        self.writeline(f"{frame.symbols.ref(node.name)}._values[{key}]")

    def visit_Call(self, node: nodes.Call, frame: Frame, forward_caller: bool = False) -> None:
        callee = node.node
        if isinstance(callee, nodes.Getattr) and not forward_caller:
            name = callee.attr
            simple = not (node.kwargs or node.dyn_args or node.dyn_kwargs)
            if name in _METHODS and simple:
                slow = f"environment.method(context, _v, {name!r})"
                self._shortcut(f"_v.{name}", _METHODS[name], slow, callee.node, frame)
                self.write("(")
                for argument in node.args:
                    self._emit("{}, ", argument, frame)
                self.write(")")
                return
            if name in MUTATORS:
                self._emit(f"environment.mutator(context, {{}}, {name!r})(*()", callee.node, frame)
                self.signature(node, frame)
                self.write(")")
                return
        self._emit("environment.call(context, {}", callee, frame)
        self.signature(node, frame, {"caller": "caller"} if forward_caller else None)
        self.write(")")

    def visit_Add(self, node: nodes.BinExpr, frame: Frame) -> None:
        terms: list[nodes.Expr] = [node]
        while isinstance(head := terms[0], nodes.Add) and len(terms) < _TERMS_PER_CHECK:
            terms[:1] = head.left, head.right
        if any(_is_const(term, int) for term in terms):
            for at, term in enumerate(terms):
                self._emit(" + {}" if at else "({}", term, frame)
            self.write(")")
            return
        # Strings are joined in one step, where `+` would copy the first of them at each.
        texts = {at: repr(t.value) for at, t in enumerate(terms) if _is_const(t, str)}
        names = [texts.get(at) or self.temporary_identifier() for at in range(len(terms))]
        joined = " ".join(texts.get(at) or f"f'{{{name}}}'" for at, name in enumerate(names))
        self.write(f"(_v if type(_v := ({joined} if True")
        for at, term in enumerate(terms):
            if at not in texts:
                self._emit(f" & (type({names[at]} := {{}}) is str)", term, frame)
        self.write(f" else {' + '.join(names)})) is str and len(_v) <= _unchecked")
        self.write(" else _budget.added(_v))")

    def _container(self, node: Any, frame: Frame) -> None:
        is_fixed = all(isinstance(item, nodes.Const) for item in node.items)
        is_target = getattr(node, "ctx", "load") != "load"
        self.write("" if is_fixed or is_target else "_keep(")
        getattr(super(), f"visit_{type(node).__name__}")(node, frame)
        self.write("" if is_fixed or is_target else ")")

    visit_List = visit_Tuple = visit_Dict = _container


def _is_name(node: nodes.Node, name: str) -> bool:
    return isinstance(node, nodes.Name) and node.name == name


def _is_const(node: nodes.Node, kind: type) -> TypeGuard[nodes.Const]:
    return isinstance(node, nodes.Const) and type(node.value) is kind


def _has_no_arguments(node: nodes.Filter | nodes.Test) -> bool:
    return not (node.args or node.kwargs or node.dyn_args or node.dyn_kwargs)
