"""Finding the gated activations that can move into the GEMM before them.

A module's `forward` is traced, so that what counts is what it does and not what things are called.
"""

import copy
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import fx, nn

from gemmtune_kernels.values.layout import Activation

EpilogueOf = Callable[[nn.Module], Activation | None]
"""The epilogue that does what a module does to [gate; up], if there is one."""


class Gate(NamedTuple):
    """Two children of `owner`: one whose output goes only to the other, a gated activation."""

    owner: nn.Module
    projection: str
    activation: str
    epilogue: Activation
    reader: nn.Module | None = None
    """The only module that reads the activation's output, if that is known."""

    def remove_activation(self) -> None:
        parent, _, name = self.activation.rpartition(".")
        setattr(self.owner.get_submodule(parent), name, nn.Identity())


def find_gates(model: nn.Module, epilogue_of: EpilogueOf) -> dict[nn.Module, Gate]:
    """By the module of the projection."""
    return {
        owner.get_submodule(gate.projection): gate
        for owner in model.modules()
        if any(epilogue_of(_unwrapped(child)) for child in owner.children())
        for gate in _gates_of(owner, epilogue_of)
    }


def _unwrapped(module: nn.Module) -> nn.Module:
    children = list(module.children())
    return children[0] if len(children) == 1 else module


class _ShallowTracer(fx.Tracer):
    """It enters only a module that does no more than hold an activation."""

    def __init__(self, epilogue_of: EpilogueOf) -> None:
        super().__init__()
        self._epilogue_of = epilogue_of

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return bool(self._epilogue_of(m)) or not self._epilogue_of(_unwrapped(m))


def _as_it_runs(module: Any) -> nn.Module:
    """fx reads the class's `forward`, though the instance may have been given another."""
    twin: nn.Module = copy.copy(module)
    twin.__class__ = type("Twin", (type(module),), {"forward": module.forward.__func__})
    return twin


def _gates_of(owner: nn.Module, epilogue_of: EpilogueOf) -> Iterator[Gate]:
    try:
        graph = _ShallowTracer(epilogue_of).trace(_as_it_runs(owner))
    except Exception:  # Any forward that branches on its tensors. Its gate stays where it is.
        return
    calls = [node for node in graph.nodes if node.op == "call_module"]
    targets = [node.target for node in calls]
    called_once = {node for node in calls if targets.count(node.target) == 1}
    for activation in calls:
        if epilogue := epilogue_of(owner.get_submodule(activation.target)):
            projection, user = _sole_source(activation), _sole_user(activation)
            if projection and {projection, activation} <= called_once:
                reader = owner.get_submodule(user.target) if user in called_once else None
                yield Gate(owner, str(projection.target), str(activation.target), epilogue, reader)


def _sole_user(node: fx.Node) -> Any:
    """The call that alone reads this node, and reads nothing else."""
    users = list(node.users)
    return users[0] if len(users) == 1 and users[0].all_input_nodes == [node] else None


def _sole_source(node: fx.Node) -> fx.Node | None:
    """The call whose output only this node reads. It may return a bias too, which none reads."""
    if len(node.all_input_nodes) != 1:
        return None
    [source] = node.all_input_nodes
    if len(source.users) > 1:
        return None
    if source.target is not operator.getitem:
        return source
    [call] = source.all_input_nodes
    reads_more = any(user.users for user in call.users if user is not source)
    return None if reads_more or source.args[1] != 0 else call
