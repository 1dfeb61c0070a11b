"""The tensors of a run without a model: those in a file, and the rest from a seed."""

from pathlib import Path

from torch import Tensor

from planner.errors import InvalidInputError, suggestion
from planner.graph.schema import Graph
from planner.graph.typed import infer_types
from spmd_runtime.generation import generate_tensor
from spmd_runtime.given import checked_tensor
from spmd_runtime.training.tensor_files import stored_tensors
from spmd_runtime.training.weights import find_stored


class RunTensors:
    def __init__(self, graph: Graph, path: Path | None, seed: int) -> None:
        self._graph, self._seed = infer_types(graph), seed
        self.stored = stored_tensors(path) if path else {}
        self._found = {source.name: find_stored(source, self.stored) for source in graph.sources}
        known = {name for source in graph.sources for name in (source.name, *getattr(source, "aliases", ()))}
        self.warnings = []
        if unknown := [name for name in self.stored if name not in known]:
            lacking = [name for name, found in self._found.items() if not found]
            text = f"{len(unknown)} of the file's tensors, such as {unknown[0]!r:.200}, are not in the plan."
            text += suggestion(unknown[0], lacking)
            if len(unknown) == len(self.stored):
                raise InvalidInputError(f"{text} Name them as the plan's inputs, parameters and buffers.")
            self.warnings.append(text)

    def whole(self, name: str) -> Tensor:
        if found := self._found[name]:
            return checked_tensor(self._graph.sources[name], found.read(), name)
        return generate_tensor(self._graph, name, self._seed)
