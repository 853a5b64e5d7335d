"""Which versions of each fp32 value a plan needs, and what they are called."""

from __future__ import annotations

from amp.graph.nodes import Node
from amp.graph.sites import Sites
from amp.model.builder import Names
from amp.plan.plan import Plan


class Naming:
    """A value keeps its name in the precision that it is made in, unless the model's interface needs it."""

    def __init__(self, sites: Sites, plan: Plan, names: Names) -> None:
        self._sites, self._plan, self._names = sites, plan, names
        view = sites.view
        self._outputs = {value.name for value in view.root.graph.output}
        self.made_low = {name for name in plan.low_io if name not in view.producer and not self._is_weight(name)}
        self.wanted: dict[bool, set[str]] = {True: set(), False: set(sites.fixed_reads)}
        """The values that are read in 16 bits (True), and in fp32 (False)."""
        for name in self._outputs:
            self.wanted[name in plan.low_io].add(name)
        self.made_low |= plan.made_low(sites)
        for key, site in sites.all.items():
            shifts = plan.rescales[key].shifts if key in plan.rescales else None
            for position, name in enumerate(site.reads):
                if not (shifts and shifts[position]):
                    self.wanted[key in plan.low].add(name)
                elif name not in view.constants:
                    self.wanted[name in self.made_low].add(name)
        self._given: dict[tuple[str, bool], str] = {}
        self.casts_down: dict[str, Node] = {}
        """Casts to the format that the model already has, by their input: they are not made again."""
        self._adopt_casts()

    def of(self, name: str, low: bool) -> str:
        if (name, low) not in self._given:
            own = low == self.name_is_low(name)
            suffix = self._plan.dtype if low else "fp32"
            self._given[name, low] = name if own else self._names.fresh(f"{name}_{suffix}")
        return self._given[name, low]

    def as_made(self, name: str) -> str:
        return self.of(name, name in self.made_low)

    def name_is_low(self, name: str) -> bool:
        if name in self._outputs:
            return name in self._plan.low_io
        if self._is_weight(name):
            return name in self.wanted[True] and name not in self.wanted[False]
        return name in self.made_low

    def _is_weight(self, name: str) -> bool:
        """It is stored in each precision that is read, and never cast."""
        return name in self._sites.view.constants or name in self._sites.sparse

    def _adopt_casts(self) -> None:
        sites, view = self._sites, self._sites.view
        for name, source in sites.widened.items():
            if name not in view.outputs:
                self._given[name, True] = source
        for key, site in sites.all.items():
            node = site.node
            if key in self._plan.low and node.op == "Cast" and view.elem(key) == sites.fmt.elem_type:
                source = node.inputs[0]
                maker = view.producer.get(source)
                local = maker.scope is node.scope if maker else any(v.name == source for v in node.scope.graph.input)
                unnamed = (source, True) not in self._given and source not in self._plan.low_io
                if local and unnamed and not self._is_weight(source) and source not in sites.widened:
                    self._given[source, True] = key
                    self.casts_down[source] = node
