"""Rewrites that keep values and gradients, by the op that they start from ("*" is any). The first that applies wins."""

from planner.frontends.builder import Rewrite
from planner.frontends.rewrites import algebra, attention, broadcasts, experts, layers, unflatten, views

SIMPLIFY: dict[str, list[Rewrite]] = {
    "identity": [algebra.drop_identity],
    "detach": [algebra.drop_detach],
    "cast": [algebra.merge_casts],
    "full": [broadcasts.expand_scalar],
    "expand": [broadcasts.merge_expands],
    "reshape": [views.merge_reshapes, broadcasts.reshape_before_expand, views.split_before_transpose],
    "transpose": [views.merge_transposes, views.merge_after_transpose],
    "slice": [views.merge_slices],
    "matmul": [views.absorb_transposes],
    "embedding": [algebra.pick_by_progression],
    "gather": [algebra.pick_by_progression],
    "where": [algebra.known_condition],
    "logical_not": [algebra.drop_double_negation],
    "*": [algebra.use_scalar, algebra.drop_neutral, broadcasts.expand_last, algebra.fold, unflatten.keep_leading_dims],
}

RECOGNISE: dict[str, list[Rewrite]] = {
    **SIMPLIFY,
    "add": [layers.rope],
    "mul": [layers.rms_norm, layers.norm_weight, layers.activation],
    "div": [layers.rms_norm, layers.activation],
    "cast": [*SIMPLIFY["cast"], layers.norm_in_own_dtype],
    "cross_entropy": [layers.loss_without_cast],
    "matmul": [*SIMPLIFY["matmul"], attention.from_softmax, experts.routed_product],
    "attention": [attention.group_heads, attention.simplify_mask],
    "sum": [experts.mixture],
}
