"""From a jaxpr to a `Graph`.

The rest of the fast path sees only the primitives that `jax.lax` exports. Those that JAX keeps to
itself are inlined here, or labelled as the public primitive that they act like.
"""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from jax import lax

from vogn_optax._curvature.examples import BATCH_AXIS
from vogn_optax._curvature.rewrite import attention
from vogn_optax._curvature.rewrite.convolution import per_example_convolution
from vogn_optax._curvature.rewrite.graph import Graph, Loop, Node, Op, Type, Value
from vogn_optax._curvature.rewrite.ragged import ragged_as_masked_dot
from vogn_optax._curvature.sums import sum_over
from vogn_optax._jaxpr.walk import (
    axis_names,
    called_jaxpr,
    interpret,
    is_literal,
    open_jaxpr,
    primitives,
    scan_counts,
    walk,
    walk_equation,
)
from vogn_optax._util.devices import cast_to_varying

_CALLS = (primitives.jit_p, primitives.closed_call_p, primitives.remat_p)
_CUSTOM_CALLS = (primitives.custom_jvp_call_p, primitives.custom_vjp_call_p)
_ACTS_LIKE = {
    primitives.add_jaxvals_p: lax.add_p,
    primitives.name_p: lax.copy_p,
    lax.sharding_constraint_p: lax.copy_p,
}
# JAX exports no object for these primitives, so they are known by name.
_CAST_TO_VARYING, _RAGGED_DOT, _EVAL_JAXPR = "pvary", "ragged_dot_general", "eval_jaxpr"
_MISHANDLED_BY_VMAP = (_RAGGED_DOT, attention.FORWARD, attention.BACKWARD)


def mixes_examples(jaxpr: Any) -> bool:
    """Whether the jaxpr has a collective over the batch, as BatchNorm does."""
    return any(BATCH_AXIS in axis_names(eqn) for eqn in walk(jaxpr))


def has_convolution(jaxpr: Any) -> bool:
    """Whether the jaxpr has a convolution, which XLA partitions wrongly under `vmap`."""
    return any(eqn.primitive is lax.conv_general_dilated_p for eqn in walk(jaxpr))


def is_mishandled_by_vmap(jaxpr: Any) -> bool:
    """Whether the jaxpr has a `ragged_dot` or cuDNN's attention."""
    return any(eqn.primitive.name in _MISHANDLED_BY_VMAP for eqn in walk(jaxpr))


def has_float16(jaxpr: Any) -> bool:
    """Whether the jaxpr computes anything in float16."""
    return any(_type(var, False).dtype == np.float16 for eqn in walk(jaxpr) for var in eqn.outvars)


def to_graph(jaxpr: Any, *, is_weighted: bool) -> Graph:
    """The graph of a closed jaxpr whose inputs all differ between examples."""
    return _Reader(is_weighted).graph(jaxpr, [True] * len(open_jaxpr(jaxpr).invars))


class _Reader:
    """Reads one jaxpr, with everything that it calls. A loop's body has a reader of its own."""

    def __init__(self, is_weighted: bool):
        self._is_weighted = is_weighted
        self._effects: list[Node] = []
        self._constants: dict[Hashable, Value] = {}
        self._repeats: dict[Hashable, Node] = {}

    def graph(self, jaxpr: Any, batched: Sequence[bool]) -> Graph:
        variables = zip(open_jaxpr(jaxpr).invars, batched, strict=True)
        inputs = [Value(*_type(var, flag)) for var, flag in variables]
        return Graph(inputs, self._inline(jaxpr, inputs), self._effects)

    def _subgraph(self, jaxpr: Any, batched: Sequence[bool]) -> Graph:
        return _Reader(self._is_weighted).graph(jaxpr, batched)

    def _inline(self, jaxpr: Any, inputs: Sequence[Value]) -> list[Value]:
        """The jaxpr's outputs as values that descend from `inputs`."""
        return interpret(jaxpr, inputs, self._convert, self._constant)

    def _constant(self, atom: Any, contents: Any) -> Value:
        key = (atom.aval, np.asarray(contents).tobytes()) if is_literal(atom) else id(contents)
        return self._constants.setdefault(key, Value(*_type(atom, False), constant=contents))

    def _convert(self, eqn: Any, inputs: list[Value]) -> list[Value]:
        primitive, params = eqn.primitive, eqn.params
        is_call = primitive in _CALLS or primitive.name == _EVAL_JAXPR
        if is_call or (primitive in _CUSTOM_CALLS and _needs_opening(eqn)):
            if params.get("differentiated") and params.get("prevent_cse"):
                inputs = _barrier(inputs)
            return self._inline(called_jaxpr(eqn), inputs)
        if primitive is lax.conv_general_dilated_p and inputs[1].batched:
            return [per_example_convolution(inputs, params, _type(eqn.outvars[0], True))]
        if primitive.name == _RAGGED_DOT:
            numbers, dtype = params["ragged_dot_dimension_numbers"], eqn.outvars[0].aval.dtype
            return [ragged_as_masked_dot(inputs, numbers, params["precision"], dtype)]
        is_cond = primitive is lax.cond_p and not params.get("branches_platforms")
        if is_cond and not _has_side_effects(eqn) and not _contains(eqn, lax.while_p):
            return self._select_branch(eqn, inputs)
        if primitive is lax.scan_p:
            return self._scan(eqn, inputs)
        if _is_batch_sum(eqn):
            node = _batch_sum(eqn, inputs)
        elif (is_cond or primitive is lax.while_p) and _needs_opening(eqn):
            node = self._switch(eqn, inputs) if is_cond else self._while(eqn, inputs)
        else:
            node = self._primitive(eqn, inputs)
        if _has_side_effects(eqn):
            self._effects.append(node)
        return node.outputs

    def _primitive(self, eqn: Any, inputs: list[Value]) -> Node:
        primitive, params = eqn.primitive, eqn.params
        is_cast = primitive.name == _CAST_TO_VARYING

        def kernel(*arrays: Any) -> Any:
            with eqn.ctx.manager:
                return primitive.bind(*arrays, **primitive.get_bind_params(params))

        call: Any = kernel
        if primitive.name in (attention.FORWARD, attention.BACKWARD):
            is_backward = primitive.name == attention.BACKWARD
            call = attention.with_examples_as_rows(kernel, is_backward=is_backward)

        def bind(_: Any, *arrays: Any) -> list[Any]:
            # A rewrite may leave an operand typed as varying over fewer devices than it was.
            typed = [
                cast_to_varying(x, axes) if (axes := _varying_axes(atom)) else x
                for x, atom in zip(arrays, eqn.outvars if is_cast else eqn.invars, strict=True)
            ]
            if is_cast:
                return typed
            if primitive is lax.reduce_sum_p and params.get("out_sharding") is None:
                return [sum_over(typed[0], params["axes"])]
            result = call(*typed)
            return result if primitive.multiple_results else [result]

        inner = list(walk_equation(eqn))
        over_batch = [other for other in inner if BATCH_AXIS in axis_names(other)]
        refused = [other for other in over_batch if other.primitive is not lax.axis_index_p]
        if self._is_weighted and refused:
            place = "" if refused[0] is eqn else f" inside {primitive.name}"
            raise ValueError(
                f"Padding cannot be kept out of this loss's {refused[0].primitive.name} over "
                f"BATCH_AXIS{place}. Pass whole batches without weights, and sized a multiple of "
                "any microbatch_size."
            )
        is_collective = not is_cast and any(map(axis_names, inner))
        pinned = is_collective or _has_side_effects(eqn) or any(map(_depends_on_vmap, inner))
        batched = bool(over_batch) or any(value.batched for value in inputs)
        op = lax.copy_p if is_cast else _ACTS_LIKE.get(primitive, primitive)
        if op is lax.broadcast_in_dim_p and not _is_sorted(params["broadcast_dimensions"]):
            op = Op.PERMUTING_BROADCAST
        node = Node(op, bind, inputs, [_type(var, batched) for var in eqn.outvars], params, pinned)
        if pinned or (batched and op is not lax.concatenate_p):
            return node
        # A model that is called twice prepares its weights twice, and a fused cell joins its gates
        # once for each kernel. The rules must see that these are the same values.
        return self._repeats.setdefault((primitive, *inputs, *params.items()), node)

    def _select_branch(self, eqn: Any, inputs: list[Value]) -> list[Value]:
        """Runs every branch and selects, as `vmap` does, but without a copy of the weights each."""
        index, *operands = inputs

        def seen_by(branch: int, operand: Value) -> Value:
            # A residual of the forward cond: only the same branch's value can matter here.
            node = operand.producer
            if node and node.op is lax.select_n_p and node.inputs[0] is index:
                return node.inputs[1 + branch]
            return operand

        def select(_: Any, *arrays: Any) -> list[Any]:
            return [lax.select_n(*arrays)]

        results = [
            self._inline(branch, [seen_by(number, operand) for operand in operands])
            for number, branch in enumerate(eqn.params["branches"])
        ]
        outputs = []
        for var, cases in zip(eqn.outvars, zip(*results, strict=True), strict=True):
            kind = _type(var, any(value.batched for value in (index, *cases)))
            outputs += Node(lax.select_n_p, select, [index, *cases], [kind]).outputs
        return outputs

    def _switch(self, eqn: Any, inputs: list[Value]) -> Node:
        flags = [value.batched for value in inputs[1:]]
        graphs = [self._subgraph(branch, flags) for branch in eqn.params["branches"]]

        def apply(examples: Any, index: Any, *arrays: Any) -> list[Any]:
            return lax.switch(index, [lambda g=graph: g.run(examples, arrays) for graph in graphs])

        return Node(lax.cond_p, apply, inputs, [_type(v, True) for v in eqn.outvars], pinned=True)

    def _while(self, eqn: Any, inputs: list[Value]) -> Node:
        split = eqn.params["cond_nconsts"]
        start = split + eqn.params["body_nconsts"]
        flags, carried = [value.batched for value in inputs], [True] * len(eqn.outvars)
        test = self._subgraph(eqn.params["cond_jaxpr"], flags[:split] + carried)
        body = self._subgraph(eqn.params["body_jaxpr"], flags[split:start] + carried)

        def apply(examples: Any, *arrays: Any) -> list[Any]:
            return lax.while_loop(
                lambda carry: test.run(examples, [*arrays[:split], *carry])[0],
                lambda carry: body.run(examples, [*arrays[split:start], *carry]),
                list(arrays[start:]),
            )

        return Node(lax.while_p, apply, inputs, [_type(v, True) for v in eqn.outvars], pinned=True)

    def _scan(self, eqn: Any, inputs: list[Value]) -> list[Value]:
        params = eqn.params
        n_consts, n_carries = scan_counts(eqn)
        carried = slice(n_consts, n_consts + n_carries)
        flags = [value.batched for value in inputs]
        while True:
            body = self._subgraph(params["jaxpr"], flags)
            after = body.outputs[:n_carries]
            grown = [flag or v.batched for flag, v in zip(flags[carried], after, strict=True)]
            if grown == flags[carried]:
                break
            flags[carried] = grown
        loop = Loop(
            lax.scan_p,
            None,
            inputs,
            [_type(var, flag) for var, flag in zip(eqn.outvars, grown, strict=False)],
            {key: params[key] for key in ("length", "reverse", "unroll")},
            pinned=True,
            body=Graph(body.inputs, after, body.effects),
            n_consts=n_consts,
        )
        if _has_side_effects(eqn):
            self._effects.append(loop)
        return [*loop.outputs, *map(loop.stack, body.outputs[n_carries:])]


def _batch_sum(eqn: Any, inputs: list[Value]) -> Node:
    device_axes = tuple(axis for axis in axis_names(eqn) if axis != BATCH_AXIS)
    # A `vmap` inside the loss turns its own axis name into an axis of the operand.
    own_axes = [axis for axis in eqn.params["axes"] if isinstance(axis, int)]

    def apply(examples: Any, *arrays: Any) -> list[Any]:
        totals = [lax.reduce_sum(array, own_axes) if own_axes else array for array in arrays]
        return [examples.psum(total, device_axes) for total in totals]

    return Node(lax.psum_p, apply, inputs, [_type(var, False) for var in eqn.outvars], pinned=True)


def _barrier(inputs: list[Value]) -> list[Value]:
    """What `remat` lowers to: a barrier that stops XLA from undoing the recomputation."""
    held = list(dict.fromkeys(value for value in inputs if value.constant is None))
    types = [Type(value.shape, value.dtype, value.batched) for value in held]
    node = Node(Op.BARRIER, lambda _, *xs: lax.optimization_barrier(xs), held, types, pinned=True)
    replacement = dict(zip(held, node.outputs, strict=True))
    return [replacement.get(value, value) for value in inputs]


def _type(atom: Any, batched: bool) -> Type:
    return Type(getattr(atom.aval, "shape", ()), getattr(atom.aval, "dtype", None), batched)


def _is_sorted(axes: Sequence[int]) -> bool:
    return list(axes) == sorted(axes)


def _varying_axes(atom: Any) -> frozenset[Hashable]:
    return atom.aval.manual_axis_type.varying if hasattr(atom.aval, "shape") else frozenset()


def _contains(eqn: Any, *wanted: Any) -> bool:
    return any(inner.primitive in wanted for inner in walk_equation(eqn))


def _needs_opening(eqn: Any) -> bool:
    """Whether the equation hides something that this module replaces or the rules look for."""
    is_replaced = any(inner.primitive.name in _MISHANDLED_BY_VMAP for inner in walk_equation(eqn))
    return is_replaced or _contains(eqn, lax.conv_general_dilated_p, lax.dot_general_p, lax.psum_p)


def _is_batch_sum(eqn: Any) -> bool:
    return (
        eqn.primitive is lax.psum_p
        and BATCH_AXIS in axis_names(eqn)
        and all(isinstance(axis, str | int) for axis in eqn.params["axes"])
        and eqn.params["axis_index_groups"] is None
    )


def _has_side_effects(eqn: Any) -> bool:
    return any(type(effect).__name__ != "NamedAxisEffect" for effect in eqn.effects)


def _depends_on_vmap(eqn: Any) -> bool:
    """Whether an example's result depends on which others are mapped with it.

    Under `vmap`, the "rbg" generators draw the whole batch from its first key. Drawn again for a
    chunk, as `remat` would have it, the numbers would not be those of the forward pass.
    """
    dtypes = [getattr(atom.aval, "dtype", None) for atom in eqn.invars]
    is_rbg = any("rbg" in getattr(dtype, "name", "") for dtype in dtypes)
    return is_rbg or eqn.primitive is lax.rng_bit_generator_p
