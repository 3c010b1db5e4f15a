"""Options and behaviour that several commands share."""

import contextlib
import sys

import click

job = click.argument("job", metavar="JOB")
store = click.argument("store", metavar="STORE")
output = click.option("--output", metavar="PATH", help="Write here, in place of the job's output.")
workers = click.option("--workers", type=int, metavar="N", help="The number of workers.")
address = click.option("--address", metavar="HOST:PORT", help="Use this Ray cluster, or `auto`.")
inline = click.option("--inline", is_flag=True, help="Run in this process, without Ray.")
overwrite = click.option(
    "--overwrite", is_flag=True, help="Replace what an earlier job left at the output."
)
reuse = click.option(
    "--reuse", metavar="STORE", help="Take the directions and all that still holds from this store."
)
settings = click.option(
    "--set",
    "settings",
    multiple=True,
    metavar="KEY=VALUE",
    help="Change a key, as in grid.x.points=101.",
)
job_dir = click.option("--job-dir", metavar="FOLDER", help="Where the job's files have moved to.")
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def results_only() -> contextlib.AbstractContextManager[object]:
    """Keep what the user's code prints out of stdout, by sending it to stderr."""
    return contextlib.redirect_stdout(sys.stderr)
