"""Rebuilds a step from Dynamo's variables, and finds the way back from the tensors that it reads.

A closure that the compiled program makes does not exist while Dynamo reads that program. There is only a
variable that describes it.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import types
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor, nn

from cellwright import internals
from cellwright.compiler.tracing import Fingerprint
from cellwright.compiler.tracing.blockers import refusal

# From an object to one that it holds: (is an attribute, the attribute's name or the item's key) for each hop.
Path = tuple[tuple[bool, Any], ...]


class Rebuilder:
    """A *root* is a value that Dynamo can hand over at run time: a tensor, or an object from outside."""

    def __init__(self, effects: Any) -> None:
        self._effects = effects
        self.roots: list[tuple[Any, Any]] = []  # each value, and its variable
        self._built: dict[int, Any] = {}

    def outside(self) -> list[tuple[Any, Any]]:
        """The objects that were there before the program began, and their sources."""
        return [(value, variable.source) for value, variable in self.roots if not isinstance(value, Tensor)]

    def value_of(self, variable: Any) -> Any:
        variable = variable.realize()
        if id(variable) not in self._built:
            self._built[id(variable)] = self._build(variable)
        return self._built[id(variable)]

    def _build(self, variable: Any) -> Any:
        kind, of = internals.dynamo_kind(variable), self.value_of
        if "TensorVariable" in kind and not kind & {"NumpyNdarrayVariable", "UnspecializedPythonVariable"}:
            return self._root(variable.as_proxy().node.meta["example_value"], variable)
        if "SymNodeVariable" in kind:
            return variable.sym_num if variable.python_type() is int else variable.evaluate_expr()
        if "ConstantVariable" in kind:
            return variable.value
        if "NestedUserFunctionVariable" in kind:
            return self._function(variable)
        if "FunctoolsPartialVariable" in kind:
            keywords = {name: of(item) for name, item in variable.keywords.items()}
            return functools.partial(of(variable.func), *map(of, variable.args), **keywords)
        if "UserMethodVariable" in kind:
            return self._method(of(variable.obj), variable.fn)
        if any("NamedTuple" in name for name in kind):
            return variable.python_type()(*map(of, variable.items))
        if kind & {"TupleVariable", "ListVariable"}:
            return variable.python_type()(map(of, variable.items))
        if "ConstDictVariable" in kind and variable.python_type() is dict:
            variable.install_dict_keys_match_guard()
            return {of(key.vt): of(item) for key, item in variable.items.items()}
        if "UserFunctionVariable" in kind and variable.source is not None:
            return self._root(variable.fn, variable)
        if "UserDefinedObjectVariable" in kind:
            if variable.source is None:
                raise _made_within(f"a {type(variable.value).__name__}")
            return self._root(variable.value, variable)
        if "NNModuleVariable" in kind:  # as strict export has them
            return self._root(internals.dynamo_frame().output.get_submodule(variable.module_key), variable)
        try:
            value = variable.as_python_constant()
        except NotImplementedError:
            raise _made_within(f"a {variable.python_type().__name__}") from None
        return value if variable.source is None else self._root(value, variable)

    def _root(self, value: Any, variable: Any) -> Any:
        self.roots.append((value, variable))
        return value

    def _method(self, owner: Any, function: types.FunctionType) -> types.MethodType:
        """The owner's guard covers only the functions of its class."""
        if not any(each is function for base in type(owner).__mro__ for each in vars(base).values()):
            raise _made_within("a method")
        return types.MethodType(function, owner)

    def _function(self, variable: Any) -> types.FunctionType:
        described = variable.closure.items if variable.closure else ()
        cells = tuple([types.CellType() for _ in described])
        function = types.FunctionType(variable.get_code(), variable.f_globals, None, None, cells)
        self._built[id(variable)] = function  # it may close over itself
        for cell, each in zip(cells, described, strict=True):
            if each.pre_existing_contents or self._effects.has_pending_mutation(each):
                cell.cell_contents = self.value_of(self._effects.load_cell(each))
        if variable.defaults:
            function.__defaults__ = self.value_of(variable.defaults)
        if variable.kwdefaults:
            function.__kwdefaults__ = self.value_of(variable.kwdefaults)
        for name, each in self._effects.store_attr_mutations.get(variable, {}).items():
            if not name.startswith("__"):
                setattr(function, name, self.value_of(each))
        return function

    def variables_of(self, tensors: Sequence[Tensor], fingerprint: Fingerprint) -> list[Any]:
        """Dynamo's variables for tensors that the roots, or the globals of the step's code, lead to."""
        frame, roots = internals.dynamo_frame(), list(self.roots)
        roots += [(names, None) for names, _ in fingerprint.scope.variables if "__name__" in names]
        paths, variables = _paths([value for value, _ in roots], fingerprint.objects), []
        for tensor in tensors:
            if id(tensor) not in paths:
                raise refusal(
                    "under torch.compile, one of its tensors is out of reach", "Close over that tensor."
                )
            number, path = paths[id(tensor)]
            value, variable = roots[number]
            if variable is None:
                variable = internals.dynamo_globals(value)
            if path:
                follow, hops = map(internals.dynamo_variable, (_follow, path))
                variable = follow.call_function(frame, [variable, hops], {}).realize()
            variables.append(variable)
        return variables

    def check_unchanged(self, fingerprint: Fingerprint) -> None:
        """Dynamo puts off assignments until the end of the program, so real objects may be out of date."""
        effects, frame, scope = self._effects, internals.dynamo_frame(), fingerprint.scope
        modules = [sys.modules.get(variables.get("__name__", "")) for variables, _ in scope.variables]
        global_names = {name for _, names in scope.variables for name in names}
        is_changed = not global_names.isdisjoint(frame.symbolic_globals)
        for value in *fingerprint.objects, *modules, *(variables for variables, _ in scope.variables):
            own = getattr(value, "__dict__", None)
            tables = (
                [own[name] for name in internals.MODULE_TABLES]
                if own and isinstance(value, nn.Module)
                else []
            )
            cells = value.__closure__ or () if isinstance(value, types.FunctionType) else ()
            for part in value, own, *tables, *cells:
                if part is None or part not in effects or not effects.is_modified(variable := effects[part]):
                    continue
                # The user's own code reads only the attributes that it names.
                assigned = effects.store_attr_mutations.get(variable) if part is value else None
                is_users = not (scope.reflects or type(value).__module__.startswith("torch"))
                is_changed |= not (
                    assigned and is_users and (scope.names | global_names).isdisjoint(assigned)
                )
        if is_changed:
            raise refusal(
                "the compiled program itself assigns to what it reads", "Close over the value instead."
            )


def _made_within(what: str) -> Exception:
    return refusal(f"it holds {what} that the compiled program itself makes", "Set that up outside.")


def _paths(roots: Sequence[Any], objects: Sequence[Any]) -> dict[int, tuple[int, Path]]:
    """For each object's id, the number of a root and the shortest path from it that stays among `objects`."""
    allowed, found = set(map(id, objects)), dict[int, tuple[int, Path]]()
    queue = deque[tuple[Any, int, Path]]((root, number, ()) for number, root in enumerate(roots))
    while queue:
        value, number, path = queue.popleft()
        if id(value) not in found:
            found[id(value)] = number, path
            queue += [(held, number, path + hops) for hops, held in _held_by(value) if id(held) in allowed]
    return found


def _held_by(value: Any) -> Iterator[tuple[Path, Any]]:
    if isinstance(value, (dict, list, tuple, deque)):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        yield from ((((False, key),), item) for key, item in items)
        return
    attributes = dict(getattr(value, "__dict__", {}))
    if isinstance(value, nn.Module):
        for table in internals.MODULE_TABLES:
            attributes.update(attributes.pop(table))
    elif isinstance(value, types.FunctionType):
        attributes |= {"__defaults__": value.__defaults__, "__kwdefaults__": value.__kwdefaults__}
        for number, cell in enumerate(value.__closure__ or ()):
            with contextlib.suppress(ValueError):  # not yet assigned
                yield ((True, "__closure__"), (False, number), (True, "cell_contents")), cell.cell_contents
    elif isinstance(value, functools.partial):
        attributes |= {"func": value.func, "args": value.args, "keywords": value.keywords}
    elif isinstance(value, types.MethodType):
        attributes = {"__self__": value.__self__}
    yield from ((((True, name),), item) for name, item in attributes.items())


def _follow(value: Any, path: Path) -> Any:
    for is_attribute, key in path:
        value = getattr(value, key) if is_attribute else value[key]
    return value
