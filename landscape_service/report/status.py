"""The text of `status`."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import TYPE_CHECKING

from landscape_service.console.units import duration, per_second
from landscape_service.core.aliases import Json
from landscape_service.core.errors import listed
from landscape_service.report.tables import describe_outcome, table

if TYPE_CHECKING:
    from landscape_service.store.store import Status

_MOST_CAUSES = 5
_MOST_METRICS = 40


def describe_status(status: "Status") -> str:
    """How far a store has come, how it is going, what it has cost, and where it came from."""
    shape = " x ".join(map(str, status.shape)) or "1"
    lines = [
        f"{status.state}: {status.evaluated:,} of {status.points:,} points measured "
        f"({status.evaluated / status.points:.2%} of {shape})",
        *_pace(asdict(status), status.runs[-1].stage if status.runs else ""),
    ]
    if status.error:
        lines.append(f"The last run failed: {status.error}")
    if status.writer:
        lines.append(f"Writer: {status.writer}")
    if status.passes is not None:
        beside = (
            ", beside the directions" if status.facts.keys() & {"eigenvalues", "search"} else ""
        )
        lines.append(f"Cost: {status.passes:,.0f} passes over the data{beside}")
    lines += _history(asdict(status))
    lines.append(f"Metrics: {listed(status.metrics, _MOST_METRICS)}")
    for hardware, choice in status.plans.items():
        lines.append(f"Path on {hardware}: {choice['path']} ({choice['reason']})")
    if status.tf32_errors:
        errors = ", ".join(f"{error:.2g} in {name}" for name, error in status.tf32_errors.items())
        lines.append(f"TF32 was used. Its largest measured relative error: {errors}")
    return "\n".join([*lines, *describe_outcome(status)])


def _pace(status: Mapping[str, Json], stage: str = "") -> Iterator[str]:
    """How a store or a matrix is going right now, and the id of its submitted job."""
    parts = []
    if status["rate"]:
        parts.append(per_second(status["rate"]))
    if status["seconds_left"]:
        of_stage = f" of this stage ({stage})" if stage else ""
        parts.append(f"about {duration(status['seconds_left'])} left{of_stage}")
    if status["workers"] is not None:
        parts.append(f"{status['workers']} worker(s)")
    if parts:
        yield f"Now: {', '.join(parts)}"
    if status["job_id"]:
        yield f"Submitted as: {status['job_id']}"


def _history(status: Mapping[str, Json]) -> Iterator[str]:
    """When a store or a matrix was made, on what, and from which code."""
    if runs := status["runs"]:
        hardware = listed(dict.fromkeys(name for run in runs for name in run["hardware"]))
        last = max(run["updated"] for run in runs)
        yield f"Runs: {len(runs)}, from {runs[0]['started']} to {last}"
        yield f"Work: {status['worker_seconds']:,.1f} worker-seconds" + (
            hardware and f" on {hardware}"
        )
    if commits := [run["commit"] for run in runs if run["commit"]]:
        yield f"Commit: {listed(dict.fromkeys(commits))}"
    for repository, commit in status["revisions"].items():
        yield f"Revision of {repository}: {commit}"
    if status["versions"]:
        yield f"Versions: {', '.join(map(' '.join, status['versions'].items()))}"


def describe_matrix(status: Mapping[str, Json]) -> str:
    """The progress of a matrix, with a row for each member, and each cause of failure once."""
    members = status["members"]
    header = [*members[0]["labels"], "state", "points", "passes"]
    rows = [
        [*member["labels"].values(), member["state"], member.get("evaluated"), member.get("passes")]
        for member in members
    ]
    complete = sum(member["state"] == "complete" for member in members)
    lines = [f"{status['state']}: {complete:,} of {len(members):,} members are complete"]
    lines += _pace(status)
    begun = [member for member in members if "runs" in member]
    runs = sorted(
        (run for member in begun for run in member["runs"]), key=lambda run: run["started"]
    )
    facts = {
        key: {k: v for member in begun for k, v in member[key].items()}
        for key in ("revisions", "versions")
    }
    lines += _history({"runs": runs, "worker_seconds": status["worker_seconds"], **facts})
    if sources := [each for member in begun for each in member["reused"]]:
        stores = listed(
            dict.fromkeys(each["store"].rpartition("/")[0] or each["store"] for each in sources)
        )
        lines.append(f"Reused: {sum(each['points'] for each in sources):,} points of {stores}")
    lines.append(table(header, rows))
    causes = Counter(member["error"] for member in members if member.get("error"))
    lines += [f"{count} member(s): {cause}" for cause, count in causes.most_common(_MOST_CAUSES)]
    return "\n".join(lines)
