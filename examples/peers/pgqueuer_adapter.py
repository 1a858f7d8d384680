"""The `pgqueuer` package on asyncpg and uvloop. `../bench/peers/adapter.rs` describes the actions.

It has only those actions that its workloads use.
"""

import asyncio
import itertools
import json
import sys
from time import monotonic

import asyncpg  # type: ignore[import-untyped]
import uvloop
from pgqueuer import AsyncpgDriver, Job, Queries, QueueManager


async def connect(url: str) -> Queries:
    return Queries(AsyncpgDriver(await asyncpg.connect(url)))


async def setup(url: str) -> None:
    await (await connect(url)).install()


async def work(url: str, concurrency: int, millis: int, report_every: int) -> None:
    print(monotonic(), flush=True)
    manager, calls = QueueManager(await connect(url)), itertools.count(1)

    @manager.entrypoint("noop")
    async def noop(job: Job) -> None:
        # Its payloads are bytes, and the other peers decode theirs.
        json.loads(job.payload or b"")
        if next(calls) % report_every == 0:
            print(monotonic(), flush=True)
        if millis:
            await asyncio.sleep(millis / 1e3)

    # This is the largest batch that pgqueuer accepts under that concurrency.
    await manager.run(batch_size=concurrency // 2, max_concurrent_tasks=concurrency)


async def single(url: str, producers: int, millis: int, padding: int, gap_micros: int) -> None:
    connections = [await connect(url) for _ in range(producers)]
    ids, start = itertools.count(), monotonic()
    sent: list[float] = []

    async def produce(queries: Queries) -> None:
        while monotonic() < start + millis / 1e3:
            number = next(ids)
            if (early_by := start + number * gap_micros / 1e6 - monotonic()) > 0:
                await asyncio.sleep(early_by)
            sent.append(monotonic())
            payload = json.dumps({"id": number, "pad": "x" * padding}, separators=(",", ":"))
            await queries.enqueue("noop", payload.encode())

    await asyncio.gather(*map(produce, connections))
    print(*sent, monotonic(), sep="\n")


async def main(action: str, url: str, *arguments: str) -> None:
    match action, [int(argument) for argument in arguments]:
        case "setup", []:
            await setup(url)
        case "work", [concurrency, millis, report_every]:
            await work(url, concurrency, millis, report_every)
        case "single", [producers, millis, padding, gap_micros]:
            await single(url, producers, millis, padding, gap_micros)
        case _:
            sys.exit("unknown action, or the wrong numbers for it")


if __name__ == "__main__":
    uvloop.run(main(*sys.argv[1:]))
