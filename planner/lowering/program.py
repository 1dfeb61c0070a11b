"""Lowers all stages, and joins them to each other and to the outside."""

from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import replace
from itertools import pairwise
from typing import Literal

from planner.decisions import Decisions
from planner.graph.analysis import Analysis
from planner.graph.schema import Buffer, Parameter
from planner.layouts.layout import Layout
from planner.layouts.links import Links
from planner.lowering.overlap import place_errands
from planner.lowering.stage import Copy, StageLowering
from planner.lowering.tables import Tables
from planner.lowering.weights import Weight
from planner.pricing.kernels import master_dtype
from planner.program import Accumulate, Port, Program, SendRecv, Stage, Step


def lower(analysis: Analysis, decisions: Decisions, links: Links) -> Program:
    return _Lowering(analysis, decisions, links).program()


class _Lowering:
    def __init__(self, analysis: Analysis, decisions: Decisions, links: Links) -> None:
        self.analysis, self.decisions, self.graph = analysis, decisions, analysis.graph
        self.tables = Tables(links)
        self.stages = [StageLowering(analysis, decisions, self.tables, self._source) for _ in decisions.stage_starts]
        self.weights: dict[str, Weight] = {}
        self.inputs: dict[tuple[int, str, Layout], tuple[Port, Copy]] = {}
        self.outputs: dict[str, Port] = {}
        self.stage_of = {
            name: bisect_right(decisions.stage_starts, position) - 1
            for name, position in analysis.folding.position.items()
            if name not in analysis.data
        }
        """Of the tensors that one stage makes. Every stage makes for itself what follows from the data alone."""
        for name in decisions.origins.keys() - analysis.data:
            self.stage_of[name] = min((self.stage_of[op] for op, _ in self.graph.readers[name]), default=0)

    def program(self) -> Program:
        graph, decisions, last = self.graph, self.decisions, len(self.stages) - 1
        messages = self._messages()
        for number in range(last + 1):
            if number:
                self._send_forward(number - 1, messages[number - 1])
            outputs = [name for name in dict.fromkeys(graph.outputs) if self.stage_of.get(name, last) == number]
            self._forward(number, outputs)
        for number, stage in reversed(list(enumerate(self.stages))):
            if graph.outputs[0] in self.analysis.differentiated and self.stage_of.get(graph.outputs[0], last) == number:
                stage.seed(stage.delivered(graph.outputs[0], decisions.results[graph.outputs[0]]))
            stage.differentiate()
            if number:
                self._send_backward(number - 1, messages[number - 1])
        layouts, nodes, segment = tuple(self.tables.layouts), self.analysis.folding.nodes, self.analysis.folding.segment
        stages = []
        for stage, (start, stop) in zip(self.stages, pairwise((*decisions.stage_starts, len(nodes))), strict=True):
            segments = segment[nodes[stop - 1].name] - segment[nodes[start].name] + 1 if nodes else 1
            settings = (layouts, self.tables.links, segments, self.analysis.training.overlap)
            stages.append(Stage(place_errands(stage.forward, *settings), place_errands(stage.backward, *settings)))
        while self.stages:
            self.stages.pop().release()
        return Program(
            devices=decisions.mesh.size,
            pipeline_ranks=decisions.pipeline_ranks,
            micro_batches=decisions.micro_batches,
            layouts=layouts,
            values=tuple(self.tables.values),
            kernels=tuple(self.tables.kernels),
            stages=tuple(stages),
            inputs=tuple(port for port, _ in self.inputs.values()),
            parameters=self._weight_ports(Parameter),
            buffers=self._weight_ports(Buffer),
            outputs=tuple(self.outputs[name] for name in graph.outputs),
        )

    def _forward(self, number: int, outputs: list[str]) -> None:
        graph, stage, count = self.graph, self.stages[number], self.decisions.micro_batches
        bounds = (*self.decisions.stage_starts, len(graph.nodes))
        own = [
            node
            for node in self.analysis.folding.nodes[bounds[number] : bounds[number + 1]]
            if node.name in self.stage_of
        ]
        made_here = self._data_ops([*outputs, *graph.updates.values(), *(name for node in own for name in node.inputs)])
        position = self.analysis.folding.position
        for node in sorted([*own, *(graph.nodes[name] for name in made_here)], key=lambda node: position[node.name]):
            stage.compute(node, self.analysis.batching.rule_of(node, count))
        for name in outputs:
            self.outputs[name] = self._output(number, name)
        for buffer, update in graph.updates.items():
            stored = self.decisions.holdings[buffer].stored
            stage.delivered(buffer, stored)
            self.weights[buffer].update = stage.moved(stage.delivered(update, stored), stored).value

    def _data_ops(self, needed: Iterable[str]) -> set[str]:
        found, pending = set(), list(needed)
        while pending:
            name = pending.pop()
            if name in self.analysis.data and name in self.graph.nodes and name not in found:
                found.add(name)
                pending += self.graph.nodes[name].inputs
        return found

    def _source(self, stage: StageLowering, name: str, wanted: Layout) -> Copy:
        analysis, decisions, tables = self.analysis, self.decisions, self.tables
        number, tensor = self.stages.index(stage), analysis.batching.type_of(name, decisions.micro_batches)
        if analysis.is_weight(name):
            if name not in self.weights:
                holding = decisions.holdings[name]
                dtype = master_dtype(tensor.dtype, name in analysis.differentiated, analysis.training)
                stored = tables.value(name, tensor._replace(dtype=dtype), holding.stored)
                is_pinned = name in decisions.pinned_tensors
                self.weights[name] = Weight(
                    tables, analysis.training, decisions.micro_batches, tensor, holding, is_pinned, stored, []
                )
            self.weights[name].stages.append(number)
            stage.made[name] = stage.use_weight(name, self.weights[name])
            return stage.made[name]
        layout = decisions.origins.get(name) or Layout(wanted.mesh, wanted.cuts)
        key = (number, name, layout.canonical())
        if key not in self.inputs:
            copy = Copy(name, layout, tables.value(name, tensor, layout), name in decisions.pinned_tensors)
            batch_dim = (
                analysis.batching.dim_of(name)
                if decisions.micro_batches > 1 or not analysis.batching.obstacle
                else None
            )
            self.inputs[key] = (Port(self.graph.sources[name].name, copy.value, (number,), batch_dim), copy)

            def give_gradient(gradient: int) -> None:
                if batch_dim is None:
                    total = tables.like(gradient)
                    stage.backward.append(Accumulate(gradient, total))
                    gradient = total
                self.inputs[key] = (replace(self.inputs[key][0], gradient=gradient), copy)

            stage.on_gradient(copy, give_gradient)
        if name in decisions.origins:
            stage.made[name] = self.inputs[key][1]
        return self.inputs[key][1]

    def _output(self, number: int, name: str) -> Port:
        stage, layout, batching = self.stages[number], self.decisions.results[name], self.analysis.batching
        copy, is_pinned = stage.delivered(name, layout), name in self.decisions.pinned_tensors
        if self.decisions.micro_batches == 1 or name not in batching.summed:
            batch_dim = None if batching.obstacle else batching.dim_of(name)
            return Port(name, stage.moved(copy, layout, is_pinned).value, (number,), batch_dim)
        steps: list[Step] = [Accumulate(copy.value, total := self.tables.like(copy.value))]
        value = self.tables.move(steps, total, copy.layout, layout, "last")
        stage.forward += steps
        return Port(name, value, (number,))

    def _messages(self) -> list[list[str]]:
        """For each boundary between stages, the tensors that cross it. One that skips a stage is handed on by it."""
        messages: list[list[str]] = [[] for _ in self.stages[1:]]
        for name in self.graph.types if messages else ():
            if name in self.stage_of:
                needed = max((self.stage_of[op] for op, _ in self.graph.readers[name]), default=0)
                for message in messages[self.stage_of[name] : needed]:
                    message.append(name)
        return messages

    def _ends(
        self, boundary: int, direction: Literal["forward", "backward"], sent: list[int]
    ) -> tuple[SendRecv, SendRecv]:
        ranks = self.decisions.pipeline_ranks
        message = f"{'activations' if direction == 'forward' else 'gradients'} {boundary}-{boundary + 1}"
        send = SendRecv(message, direction, "send", boundary % ranks, (boundary + 1) % ranks, tuple(sent))
        return send, replace(send, role="recv", values=tuple(map(self.tables.like, sent)))

    def _send_forward(self, boundary: int, names: list[str]) -> None:
        earlier, later = self.stages[boundary : boundary + 2]
        copies = [earlier.made[name] for name in names]
        send, receive = self._ends(boundary, "forward", [copy.value for copy in copies])
        if copies:
            earlier.forward.append(send)
            later.forward.append(receive)
        for copy, value in zip(copies, receive.values, strict=True):
            later.made[copy.name] = Copy(copy.name, copy.layout, value, copy.is_pinned)

    def _send_backward(self, boundary: int, names: list[str]) -> None:
        earlier, later = self.stages[boundary : boundary + 2]
        gradients = {name: gradient for name in names if (gradient := later.made[name].gradient) is not None}
        send, receive = self._ends(boundary, "backward", list(gradients.values()))
        if gradients:
            later.backward.append(send)
            earlier.backward.append(receive)
        for name, value in zip(gradients, receive.values, strict=True):
            earlier.add_gradient(earlier.made[name], value)

    def _weight_ports(self, kind: type) -> tuple[Port, ...]:
        weights = (
            (name, self.weights.get(name)) for name, source in self.graph.sources.items() if isinstance(source, kind)
        )
        return tuple(
            Port(name, weight.stored, tuple(weight.stages), None, weight.gradient, weight.update)
            for name, weight in weights
            if weight
        )
