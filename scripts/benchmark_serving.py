"""The server's speed against `translate` on the same lines, and its memory over many requests.

    python scripts/benchmark_serving.py RUN test.en --lines 192
    python scripts/benchmark_serving.py RUN test.en --requests 10000

Each client sends one line and waits for its answer. The clients share the server's cores.
"""

import argparse
import asyncio
import os
import re
import subprocess
import sys
import time
from itertools import islice
from pathlib import Path

import aiohttp
import psutil
from measuring import ratios, spread

import mtgraph
from mtgraph import memory


async def ask(url: str, lines: list[str], clients: int) -> list[str]:
    found, waiting = [""] * len(lines), enumerate(lines)

    async def client() -> None:
        async with aiohttp.ClientSession(raise_for_status=True) as session:
            for n, line in waiting:
                async with session.post(f"{url}/translate", json={"q": line}) as response:
                    found[n] = (await response.json())["translatedText"]

    await asyncio.gather(*(client() for _ in range(clients)))
    return found


def speed(flags: argparse.Namespace, url: str, lines: list[str]) -> None:
    translator = mtgraph.load(flags.run)
    memory.reuse_freed_memory()  # As the command does.
    sides = {
        "translate": lambda own: translator.translate(own, beam=flags.beam),
        "serve": lambda own: asyncio.run(ask(url, own, flags.clients)),
    }
    rates, found = {name: [] for name in sides}, {}
    for work in sides.values():
        work(lines[:8])
    for _ in range(flags.repeats):
        for name, work in sides.items():
            started = time.perf_counter()
            found[name] = work(lines)
            rates[name].append(len(lines) / (time.perf_counter() - started))
    for name, own in rates.items():
        print(f"{name}: {spread(own, '.1f')} lines a second")
    print(f"serve over translate: {ratios(rates['serve'], rates['translate'])}")
    print(f"{sum(map(str.__eq__, *found.values()))} of {len(lines)} translations are the same")


def growth(flags: argparse.Namespace, url: str, lines: list[str], server: psutil.Process) -> None:
    """No two requests are the same, so that a cache would show."""
    step = flags.requests // 10
    for start in range(0, flags.requests, step):
        own = [f"{lines[n % len(lines)]} {n}" for n in range(start, start + step)]
        asyncio.run(ask(url, own, flags.clients))
        print(f"{start + step:,} requests: {server.memory_info().rss / 2**20:.1f} MiB resident")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("source", type=Path)
    parser.add_argument("--lines", type=int, default=192)
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--beam", type=int)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--requests", type=int, help="measure memory over this many, and not speed")
    flags = parser.parse_args()
    lines = list(islice(flags.source.read_text("utf-8").splitlines(), flags.lines))
    command = [sys.executable, "-m", "mtgraph", "serve", flags.run, "--port", "0"]
    command += ["--beam", str(flags.beam)] * bool(flags.beam)
    no_key = os.environ | {"MTGRAPH_API_KEY": ""}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=no_key) as server:
        try:
            url = next(m[0] for line in server.stderr if (m := re.search(r"http://\S+\d", line)))
            if flags.requests:
                growth(flags, url, lines, psutil.Process(server.pid))
            else:
                speed(flags, url, lines)
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
