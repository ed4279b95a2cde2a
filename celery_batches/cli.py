"""Our part of the ``celery`` command, which loads this module through an entry point.

Loading it imports the package, and that registers the commands of ``celery inspect`` and
``celery control``. The app's module need not import anything of ours, and in Django it does not.
"""

import click

from .compat.command_line import offer_remote_commands

#: The entry point must name a command. This one stays out of the help while it has no subcommand.
batches = click.Group("batches", help="Commands for batch tasks.", hidden=True)

offer_remote_commands()
