"""The command group: logging, and errors as messages with an exit status."""

import atexit
import gc
import logging
import sys

import click

from landscape_service.cli import results, sweeps, training
from landscape_service.core.errors import LandscapeError


class _ToStderr(logging.Handler):
    """Prints log records to whatever `sys.stderr` is at the time."""

    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time, since a progress bar redirects it.
        print(self.format(record), file=sys.stderr, flush=True)


class _Commands(click.Group):
    """Runs a command with logging on, and turns an error into a message and an exit status."""

    def invoke(self, context: click.Context) -> object:
        logger = logging.getLogger("landscape_service")
        handler = _ToStderr()
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
        logger.propagate = False
        try:
            return super().invoke(context)
        except LandscapeError as error:
            click.echo(f"Error: {error}", err=True)
            context.exit(error.exit_status)
        except KeyboardInterrupt as interruption:
            context.exit(getattr(interruption, "exit_status", 130))
        finally:
            logger.removeHandler(handler)
            logger.propagate = True

    def list_commands(self, context: click.Context) -> list[str]:
        """The commands in the order in which they were added, where click would sort them."""
        return list(self.commands)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="landscape-service")
def main() -> None:
    """High-resolution loss landscapes of PyTorch models.

    Exit status: 0 done, 1 the run failed, 2 the job is wrong, 130 or 143 interrupted.
    """
    atexit.register(gc.freeze)  # Python's last search for garbage takes a second with torch loaded.


for command in (*sweeps.COMMANDS, *training.COMMANDS, *results.COMMANDS):
    main.add_command(command)
