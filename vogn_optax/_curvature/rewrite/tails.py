"""Finds the tails: the last operations before each gradient, which expand it to a leaf's size."""

from collections import Counter
from collections.abc import Iterable

from jax import lax

from vogn_optax._curvature.rewrite.graph import Graph, Loop, Node, Value

# Operations that combine several gradients without multiplying one example's values together.
_COMBINING = frozenset({lax.add_p, lax.sub_p, lax.concatenate_p, lax.stack_p, lax.select_n_p})


class Tails:
    """The nodes of a graph that nothing but gradients depend on.

    Walking back from a gradient, a tail passes through operations with one batched operand and
    through sums. It ends after the first product of batched values, and before any value that the
    rest of the graph reads. Nodes that a rule builds later, on top of the graph, belong to the
    tails too. Which nodes they take affects speed and memory, never the result.
    """

    def __init__(self, graph: Graph, gradients: Iterable[Value]):
        self.graph = graph
        self._plain = Counter(graph.outputs) - Counter(gradients)
        self._rest: set[Node] = set()
        for node in reversed(graph.nodes):
            if not (node in self and all(map(self.owns, node.outputs))):
                self._rest.add(node)

    def owns(self, value: Value) -> bool:
        """Whether `value` only ever passes on into gradients."""
        return value not in self._plain and all(
            reader in self and _passes_gradient(reader)
            for reader in self.graph.readers.get(value, ())
        )

    def __contains__(self, node: Node | None) -> bool:
        if node is None or node.pinned or node in self._rest:
            return False
        return any(kind.batched for kind in node.types)

    def inside(self, loop: Loop) -> "Tails":
        """The tails in a loop: those of the stacked outputs that only pass on into gradients."""
        step = loop.live_step(self.graph.readers)
        return Tails(step.body, [v.step for v in step.stacked if v.step and self.owns(v)])

    def cut(self, outputs: Iterable[Value], *, recompute_shared: bool = False) -> Graph:
        """The tails that end in `outputs`, as a graph whose inputs come from the rest.

        With `recompute_shared`, shared values are computed inside it wherever they can be.
        """
        outputs = list(outputs)
        inputs, seen, pending = [], set(), outputs[::-1]
        while pending:
            value = pending.pop()
            if value in seen or value.constant is not None:
                continue
            seen.add(value)
            node = value.producer
            # A broadcast is cheaper to redo for a chunk than to keep.
            is_cheap = value.op is lax.broadcast_in_dim_p or (
                recompute_shared and not value.batched
            )
            if node and (node in self or (is_cheap and not node.pinned)):
                pending.extend(reversed(node.inputs))
            else:
                inputs.append(value)
        return Graph(inputs, outputs)


def _passes_gradient(node: Node) -> bool:
    return node.op in _COMBINING or sum(value.batched for value in node.inputs) == 1
