"""Accuracy on the held-out images, by epoch and by time."""

from typing import TYPE_CHECKING, Any

from cellwright import plots

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def draw(results: dict[str, Any]) -> "Figure":
    picture = plots.figure(11, 4.2)
    by_epoch, by_wall, by_cpu = picture.subplots(1, 3, sharey=True)
    for trial in results["trials"]:
        history, share = trial["history"], trial["batch_size"] / trial["training_images"]
        name = (
            f"{plots.label(trial['cell'])}, {trial['layers']} \N{MULTIPLICATION SIGN} {trial['hidden_size']}"
        )
        name += f": {trial['test']['accuracy']:.1%} on test" if trial["test"] else ""
        name += " (diverged)" * (trial["status"] == "diverged")
        accuracy = [100 * row["valid_accuracy"] for row in history]
        by_epoch.plot([row["step"] * share for row in history], accuracy, ".-", label=name)
        by_wall.plot([row["seconds"] / 60 for row in history], accuracy, ".-")
        by_cpu.plot([row["cpu_seconds"] / 60 for row in history], accuracy, ".-")
    for axes, unit in (
        (by_epoch, "epochs"),
        (by_wall, "minutes of wall time"),
        (by_cpu, "minutes of CPU time"),
    ):
        axes.set(xlabel=unit, xlim=(0, None), ylim=(None, 100))
        axes.grid(alpha=0.3)
    by_epoch.set_ylabel("accuracy on held-out images (%)")
    picture.legend(loc="outside lower center", ncols=3, frameon=False)
    picture.suptitle(f"Images read pixel by pixel, {'permuted' if results['permuted'] else 'in order'}")
    return picture
