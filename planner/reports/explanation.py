"""One screen on what a plan decided and where its time and memory go."""

from collections.abc import Sequence
from dataclasses import dataclass

from planner.plan import Baseline, Plan, Search
from planner.reports.figures import Figures, bytes_text, figures_of, seconds_text, summary_blocks
from planner.reports.layers import COST_COLUMNS, Layer, Ledger, Traffic, traffic_of
from planner.reports.reading import Reading
from planner.reports.splits import splits_text
from planner.reports.tables import Block, Printable, Table, amount, counted

LAYERS_ON_ONE_SCREEN = 12
TRAFFIC_ON_ONE_SCREEN = 5


@dataclass(frozen=True)
class Explanation(Printable):
    figures: Figures
    layers: Sequence[Layer]
    traffic: Sequence[Traffic]
    baselines: Sequence[Baseline]
    search: Search
    warnings: Sequence[str]

    def blocks(self, everything: bool = False) -> list[Block]:
        layers = layers_table(self.layers, None if everything else LAYERS_ON_ONE_SCREEN)
        traffic = traffic_table(self.traffic[: None if everything else TRAFFIC_ON_ONE_SCREEN])
        return summary_blocks(self.figures, self.search, self.baselines, self.warnings, [layers, traffic])


def explain(plan: Plan) -> Explanation:
    layers = Ledger(Reading(plan)).layers()
    return Explanation(figures_of(plan), layers, traffic_of(plan), plan.baselines, plan.search, plan.warnings)


def layers_table(layers: Sequence[Layer], most: int | None) -> Table:
    """The costliest, in the model's order. Columns that would be empty are left out."""
    by_cost = sorted(range(len(layers)), key=lambda place: -layers[place].busy_s)
    shown, rest = (
        [layers[place] for place in sorted(places)] for places in (by_cost[:most], by_cost[most or len(layers) :])
    )
    columns = {
        "Layers": [layer.name for layer in shown],
        "split": [splits_text(layer.splits) for layer in shown],
        "weights": [layer.weights for layer in shown],
        "recomputed": [layer.recomputed_text for layer in shown],
        **{heading: [layer.costs[place] for layer in shown] for place, heading in enumerate(COST_COLUMNS)},
    }
    columns = {heading: cells for heading, cells in columns.items() if set(cells) - {"", "-"}}
    rest_s = seconds_text(sum(layer.compute_s for layer in rest))
    note = f"And {counted(len(rest), 'smaller layer')}, with {rest_s} of compute: see --all." if rest else ""
    return Table(list(columns), list(zip(*columns.values(), strict=True)), note)


def traffic_table(traffic: Sequence[Traffic]) -> Table:
    rows = [
        [
            f"{each.kind.replace('_', '-')} of {each.of}",
            str(each.group_size),
            amount(each.runs),
            bytes_text(each.received_bytes),
            seconds_text(each.time_s),
            "yes" if each.overlapped else "no",
        ]
        for each in traffic
    ]
    return Table(["Communication", ">devices", ">runs", ">received", ">time", "overlapped"], rows)
