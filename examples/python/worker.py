"""A pgwake worker on psycopg 3.2.4 or later. Set DATABASE_URL, and run `python worker.py QUEUE`."""

import logging
import os
import random
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from datetime import timedelta

import psycopg
from psycopg.rows import DictRow, dict_row

Connection = psycopg.Connection[DictRow]
Handler = Callable[[DictRow], object]
log = logging.getLogger(__name__)


def fetch_blocking(db: Connection, queue: str, lease: timedelta, timeout: float) -> DictRow | None:
    """Claims a task, or returns None after `timeout` seconds. The connection must be listening."""
    deadline = time.monotonic() + timeout
    while not (task := db.execute("SELECT * FROM pgwake.claim(%s, lease => %s)", [queue, lease]).fetchone()):
        if time.monotonic() >= deadline:
            return None
        [row] = db.execute("SELECT pgwake.next_poll(%s)", [queue])
        wake_at = min(deadline, time.monotonic() + row["next_poll"].total_seconds())
        while (left := wake_at - time.monotonic()) > 0:
            if {note.payload for note in db.notifies(timeout=left, stop_after=1)} & {f"plain:{queue}", "maintenance"}:
                break
    return task


def run(db: Connection, thread: ThreadPoolExecutor, handler: Handler, task: DictRow, lease: timedelta) -> None:
    """Runs the handler on `thread`, renews the lease meanwhile, and settles the task."""
    outcome, receipt = thread.submit(handler, task), [task["id"], task["token"]]
    try:
        while not wait([outcome], timeout=lease.total_seconds() / 3).done:
            db.execute("SELECT pgwake.extend(%s, %s, %s)", [*receipt, lease])
        if (error := outcome.exception()) is not None:
            db.execute("SELECT pgwake.fail(%s, %s, %s)", [*receipt, ascii(error)])
        else:
            db.execute("SELECT pgwake.ack(%s, %s)", receipt)
    except psycopg.Error as error:
        if error.sqlstate != "PW001":
            raise
        log.warning("task %s was cancelled or claimed again", task["id"])
    finally:
        wait([outcome])


def work(url: str, queue: str, handler: Handler, lease: timedelta = timedelta(seconds=30)) -> None:
    """Handles the queue's tasks for ever, and reconnects with backoff."""
    backoff, thread = 0.05, ThreadPoolExecutor(1)
    while True:
        try:
            with psycopg.connect(url, autocommit=True, row_factory=dict_row, connect_timeout=10) as db:
                db.execute("LISTEN pgwake")
                while True:
                    # The next claim sees whatever these announced, and a busy worker would pile them up.
                    list(db.notifies(timeout=0))
                    if task := fetch_blocking(db, queue, lease, timeout=60):
                        run(db, thread, handler, task, lease)
                    backoff = 0.05
        except (psycopg.OperationalError, psycopg.errors.ReadOnlySqlTransaction) as error:
            log.warning("will connect again: %s", error)
            time.sleep(backoff * random.uniform(0.5, 1))
            backoff = min(backoff * 2, 2)


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        work(os.environ.get("DATABASE_URL", ""), sys.argv[1], lambda task: print(task["payload"], flush=True))
