"""The ``celery`` command."""

import click
from celery.bin.control import control, inspect
from celery.worker.control import Panel

from . import hooks


def offer_remote_commands() -> None:
    """Before 5.4, Celery lists the remote commands as it is imported, before ours exist."""
    for command in inspect, control:
        names = [n for n, meta in Panel.meta.items() if meta.type == command.name and meta.visible]
        for parameter in command.params:
            if parameter.name == "action" and isinstance(parameter.type, click.Choice):
                hooks.CLI_CHOICES.replace(parameter.type, tuple(names))
