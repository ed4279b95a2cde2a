"""A private PostgreSQL on a loopback port."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from . import programs
from .process import LocalProcess, free_port


class Postgres:
    def __init__(self):
        self.port = free_port()
        # It refuses to run as root, and another user cannot enter pytest's folders.
        user = "nobody" if os.geteuid() == 0 else None
        self._folder = folder = Path(tempfile.mkdtemp(prefix="postgres-"))
        if user:
            shutil.chown(folder, user)
        binaries, data = programs.postgres(), folder / "data"
        create = [binaries / "initdb", "-D", data, "-U", "postgres", "-A", "trust", "--no-sync"]
        subprocess.run(
            [*create, "-E", "UTF8"], user=user, cwd=folder, check=True, stdout=subprocess.DEVNULL
        )
        command = [binaries / "postgres", "-D", data, "-p", self.port, "-h", "127.0.0.1", "-F"]
        self._process = LocalProcess(
            "postgres", [*command, "-k", ""], folder, ready=self._answers, cwd=folder, user=user
        )

    def start(self):
        self._process.start().ready()
        return self

    def teardown(self):
        self._process.teardown()
        shutil.rmtree(self._folder)

    def query(self, text, database="postgres"):
        import psycopg
        from psycopg.rows import dict_row

        address = {"host": "127.0.0.1", "port": self.port, "user": "postgres", "dbname": database}
        with psycopg.connect(**address, autocommit=True, row_factory=dict_row) as connection:
            cursor = connection.execute(text)
            return cursor.fetchall() if cursor.description else None

    def drop_connections(self, database):
        others = f"pg_stat_activity WHERE datname = '{database}'"
        self.query(f"SELECT pg_terminate_backend(pid, 10000) FROM {others}")

    def _answers(self):
        import psycopg

        try:
            return self.query("SELECT 1")
        except psycopg.OperationalError:
            return False
