"""The example's worker, with a handler that reports each start and does what the payload says."""

import os
import time
from datetime import timedelta

from psycopg.rows import DictRow

from worker import work


def handle(task: DictRow) -> None:
    print(task["id"], flush=True)
    if task["payload"] == b"fail":
        raise ValueError("no\0good")
    time.sleep(float(task["payload"]))


work(os.environ["DATABASE_URL"], "q", handle, lease=timedelta(seconds=float(os.environ["LEASE"])))
