"""Reads a solution back as decisions for every op and tensor."""

from collections.abc import Sequence

from planner.decisions import Decisions, Holding
from planner.layouts.layout import Layout
from planner.search.problem import End
from planner.search.recomputation import Recomputation


def decode(recomputation: Recomputation, choices: Sequence[int]) -> Decisions:
    formulation = recomputation.formulation
    analysis, pins, configuration = formulation.context.analysis, formulation.context.pins, formulation.configuration
    by_template = {
        name: options.strategy(choices[formulation.nodes[name]]) for name, options in formulation.options.items()
    }
    holdings: dict[str, Holding] = {}
    origins: dict[str, Layout] = {}
    results: dict[str, Layout] = {}
    stops: dict[str, tuple[Layout, ...]] = {}
    for flow, path in zip(analysis.flows, formulation.paths, strict=True):
        name = flow.tensors[0]

        def layout(end: End, name: str = name) -> Layout:
            return end.layouts.layout(choices[end.node], formulation.mesh, analysis.graph.types[name].rank)

        if path.holdings:
            holding = path.holdings[1].holding(choices[path.holdings[0]])
            holdings.update(dict.fromkeys(flow.tensors, holding))
            results[name] = holding.stored
        if path.origin:
            origins.update(dict.fromkeys(flow.tensors, layout(path.origin)))
        if path.stops:
            stops.update(dict.fromkeys(flow.tensors, tuple(map(layout, path.stops))))
        if path.result:
            results[name] = layout(path.result)
    pinned = {name for name, options in formulation.options.items() if not options.native}
    dropped, dropped_tapes = recomputation.dropped(choices)
    return Decisions(
        mesh=formulation.mesh,
        pipeline_ranks=configuration.pipeline_ranks,
        micro_batches=configuration.micro_batches,
        stage_starts=formulation.partition.starts,
        strategies={name: by_template[template] for name, template in analysis.folding.template.items()},
        holdings=holdings,
        origins=origins,
        stops=stops,
        results=results,
        pinned=frozenset(copy for name in pinned for copy in analysis.copies[name]),
        pinned_tensors=frozenset(pins.tensors),
        dropped=dropped,
        dropped_tapes=dropped_tapes,
        kept=frozenset(recomputation.kept),
        regathered=frozenset(recomputation.regathered),
    )
