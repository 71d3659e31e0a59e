"""How large the gradient is, against distance in time and against depth."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from cellwright import plots
from cellwright.errors import InputError
from cellwright.inspection.recording import Recorded, for_json, record

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_AXIS_RANGE = 1e-30, 1e30


@dataclass(frozen=True)
class Flow:
    """`by_distance[name][d]` is the gradient's size in that recurrence's state, `d` steps before the loss."""

    by_distance: dict[str, Tensor]

    @property
    def by_depth(self) -> dict[str, float]:
        """Each recurrence's norm over all steps."""
        return {name: math.hypot(*sizes.tolist()) for name, sizes in self.by_distance.items()}

    def rows(self) -> list[dict[str, Any]]:
        last = len(next(iter(self.by_distance.values()))) - 1
        distances = sorted({0, *(10**power for power in range(len(str(last)))), last} & {*range(last + 1)})
        return [
            {
                "layer": name,
                **{f"{d} back": sizes[d].item() for d in distances},
                "all steps": self.by_depth[name],
            }
            for name, sizes in self.by_distance.items()
        ]

    def as_json(self) -> dict[str, Any]:
        depths = for_json(torch.tensor(list(self.by_depth.values()), dtype=torch.float64))
        return {
            "by_distance": {name: for_json(sizes) for name, sizes in self.by_distance.items()},
            "by_depth": dict(zip(self.by_distance, depths, strict=True)),
        }

    def figure(self) -> "Figure":
        return draw({"": self})


def gradients(module: nn.Module, x: Tensor, lengths: Tensor | None = None, seed: int = 0) -> Flow:
    """The gradient of a loss on each sequence's last output, with respect to the states at every step.

    The loss is the output's component along a random unit vector, and sizes are root mean squares over the
    batch. A reverse recurrence is measured from the first output instead. `module` is a layer, or anything
    else that runs layers or scans and returns their sequence of outputs first.
    """
    with torch.inference_mode(False), torch.enable_grad():
        y, recorded = record(module, x, lengths)
        if y.dim() != 3:
            raise InputError(f"the output has the shape {tuple(y.shape)}; give a batch of sequences")
        batch = torch.arange(y.shape[1])
        lengths = torch.full_like(batch, len(y)) if lengths is None else torch.as_tensor(lengths).cpu()
        direction = torch.randn(y.shape[1:], dtype=y.dtype, generator=torch.Generator().manual_seed(seed))
        direction /= direction.norm(dim=1, keepdim=True)
        sizes: dict[str, Tensor] = {}
        for reverse in {each.job.reverse for each in recorded}:
            read = y[0] if reverse else y[lengths - 1, batch]
            probes = [probe for each in recorded for probe in each.probes]
            found = torch.autograd.grad(read, probes, direction, retain_graph=True, materialize_grads=True)
            of_probe = dict(zip(probes, found, strict=True))
            sizes |= {
                each.name: _by_distance(each, torch.cat([of_probe[p] for p in each.probes], -1), lengths)
                for each in recorded
                if each.job.reverse == reverse
            }
    return Flow({each.name: sizes[each.name] for each in recorded})


def _by_distance(recorded: Recorded, gradient: Tensor, lengths: Tensor) -> Tensor:
    distance = torch.arange(int(lengths.max()))[:, None]
    step = distance.expand(-1, len(lengths)) if recorded.job.reverse else lengths - 1 - distance
    real = distance < lengths
    gradient = gradient[step.clamp(min=0), torch.arange(len(lengths))].where(real[..., None], 0).flatten(1)
    scale = gradient.abs().amax(1).clamp(min=1e-300)  # squares would leave float64's range
    return (gradient / scale[:, None]).norm(dim=1) * scale / real.sum(1).double().sqrt()


def draw(flows: Mapping[str, Flow]) -> "Figure":
    """Of one flow, every layer. Of several, each one's last layer; names that begin alike share a colour."""
    figure = plots.figure(11, 4.2)
    time, depth = figure.subplots(1, 2, width_ratios=(3, 2))
    families = [name.split(" ")[0] for name in flows]
    for number, (name, flow) in enumerate(flows.items()):
        family = families[number]
        look = {
            "color": f"C{list(dict.fromkeys(families)).index(family)}",
            "linestyle": ("-", "--", ":", "-.")[families[:number].count(family) % 4],
        }
        for reverse in False, True:
            if norms := [n for layer, n in flow.by_depth.items() if layer.endswith("reverse") == reverse]:
                shares = _clipped(torch.tensor(norms, dtype=torch.float64) / norms[-1])
                style = {"color": "0.3", "linestyle": "--" if reverse else "-"} if len(flows) == 1 else look
                depth.plot(range(1, len(norms) + 1), shares, marker="o", **style)
        if len(flows) == 1:
            for layer, sizes in flow.by_distance.items():
                time.plot(_clipped(sizes), label=layer)
        else:
            time.plot(_clipped([*flow.by_distance.values()][-1]), label=plots.label(name), **look)
    both_ways = len(flows) == 1 and any(layer.endswith("reverse") for layer in flow.by_depth)
    time.set(xlabel="steps before the loss", ylabel="size of the gradient", title="Through time")
    depth.set(
        xlabel="layer (the last is next to the loss)" + "; dashed: reverse" * both_ways,
        ylabel="norm over all steps, relative to the last layer's",
        title="Through depth",
    )
    for axes in time, depth:
        axes.set_yscale("log", nonpositive="mask")
        low, high = axes.get_ylim()
        # At least two decades, or a slight change would fill the picture.
        spare = max(1.0, 100 * low / high) ** 0.5
        axes.set_ylim(max(low / spare, _AXIS_RANGE[0]), min(high * spare, _AXIS_RANGE[1]))
        axes.xaxis.get_major_locator().set_params(integer=True, min_n_ticks=1)
        axes.grid(alpha=0.3)
    scaled = any(" x" in name for name in flows) and len(flows) > 1
    title = "xN: N times the\nrecurrent weights" if scaled else None
    figure.legend(loc="outside right upper", frameon=False, title=title)
    return figure


def _clipped(sizes: Tensor) -> Tensor:
    """Values far outside the picture would overflow its logarithmic axis."""
    return sizes.clamp(_AXIS_RANGE[0] / 1e10, _AXIS_RANGE[1] * 1e10).where(sizes != 0, 0)
