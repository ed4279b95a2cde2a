"""kombu makes a message's file before it writes to it, and a worker exits if it reads it then."""

import os
import tempfile
from pathlib import Path
from types import SimpleNamespace

from kombu.transport.filesystem import Channel


def put_whole(channel, queue, payload, put=Channel._put, **options):
    folder = Path(channel.data_folder_out)
    with tempfile.TemporaryDirectory(dir=folder.parent) as aside:
        put(SimpleNamespace(data_folder_out=aside), queue, payload, **options)
        for file in Path(aside).iterdir():
            os.rename(file, folder / file.name)


def write_messages_whole():
    Channel._put = put_whole
