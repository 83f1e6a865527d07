"""graph=routed against dense attention: the loss of an imported decoder-only model, and speed.

    python scripts/benchmark_routed.py loss MODEL --source talk.de --reference talk.en --tokens 7000
    python scripts/benchmark_routed.py speed MODEL --source talk.de --reference talk.en

`loss` scores each document's references from token 1,024 up to --tokens. Beside `dense` and
`routed`, a token reads the first span and either five earlier pairs or a window of as many keys as
`routed` reads. Past the trained length `dense` slides, and those two are left out.

`speed` joins the documents. It keeps a share of the model's layers and of its vocabulary, so that
the parts of the work keep their proportions. Here `dense` reads all, and does not slide.
"""

import argparse
import multiprocessing
import resource
import time
from dataclasses import replace
from pathlib import Path
from statistics import median

import numpy as np
import psutil
import torch
from measuring import matmul_flops

import mtgraph
from mtgraph import memory
from mtgraph.accelerate import accelerate
from mtgraph.data.windows import Window
from mtgraph.decoding.decoder import Decoder
from mtgraph.graphs.routes import NEAR, POSITION, SPAN, Routes
from mtgraph.graphs.topology import BUILT_IN, Topology
from mtgraph.model.prompts import prompt_of
from mtgraph.model.transformer import Transformer

SKIPPED = 1024


def on_graph(network, graph, **changes):
    """The same weights, or the first of them, on another graph."""
    config, words = replace(network.config, **changes), len(network.target_embedding)
    words = words * config.decoder_layers // network.config.decoder_layers
    other = Transformer(config, Topology(graph), words, words).eval()
    weights = network.state_dict()
    other.load_state_dict(
        {k: weights[k][: len(x)] for k, x in other.state_dict().items()}, assign=True
    )
    return accelerate(other)


def cut(pairs, framing, tokens):
    """The pairs that fit, as a window, and where each starts."""
    sizes = [len(prompt_of(s, n == 0, framing)) + len(t) for n, (s, t) in enumerate(pairs)]
    count = int((np.cumsum(sizes) <= tokens).sum())
    return Window(*map(list, zip(*pairs[:count], strict=True))), np.cumsum([0, *sizes[:count]])


@torch.no_grad()
def losses(engine, routed, window, starts):
    """For each condition: the loss of each pair, and the mean keys that a token reads."""
    found = {"dense": (-np.array(engine.score([window], 1)), starts[-1] / 2)}
    batch = routed.batch([window], engine.framing)
    routes = batch.target.graph.edges
    positions, near = routes.table[:, POSITION], routes.table[:, NEAR]
    far = (routes.routing.count + 1) * SPAN
    keys = np.minimum(positions + 1, positions + 1 - near * SPAN + far).mean()
    found["routed"] = -np.array(replace(engine, networks=[routed]).score([window], 1)), keys
    if starts[-1] > routed.config.max_positions:
        return found
    earliest = starts[(starts.searchsorted(positions, "right") - 6).clip(0)]
    for name, first in ("5 pairs", earliest), ("window", (near * SPAN - far + SPAN).clip(0)):
        table = routes.table.copy()
        table[:, NEAR] = first // SPAN
        fixed = Routes(
            replace(routes.routing, rates=None),
            *(routes.texts, table, torch.from_numpy(table), routes.slots),
            reads_chosen=False,
        )
        table[:, -1] = 0  # Nothing is moved.
        graphs = {0: replace(batch.target.graph, edges=fixed, token_edges=fixed)}
        scores = routed(replace(batch, target=replace(batch.target, graphs=graphs)))
        of_pairs = [-own.sum().item() for own in scores.split(batch.label_counts.tolist())]
        read = positions + 1 - (table[:, NEAR] - 1).clip(0) * SPAN
        found[name] = np.array(of_pairs), read.mean()
    return found


def report_losses(engine, graph, documents, tokens):
    routed, rows = on_graph(engine.networks[0], graph), []
    for number, pairs in enumerate(documents, 1):
        window, starts = cut(pairs, engine.framing, tokens)
        found, kept = losses(engine, routed, window, starts), starts[:-1] >= SKIPPED
        labels = np.array([len(ids) + 1 for ids in window.target])[kept]
        rows.append({"labels": labels} | {name: own[kept] for name, (own, _) in found.items()})
        reads = ", ".join(f"{name} {keys:.0f}" for name, (_, keys) in found.items())
        print(f"Document {number}, {starts[-1]} tokens. Keys without sliding: {reads}")
        summarize(rows[-1])
    print("All documents")
    summarize({name: np.concatenate([row[name] for row in rows]) for name in rows[0]})


def summarize(row):
    loss = {name: own.sum() / row["labels"].sum() for name, own in row.items() if name != "labels"}
    for name, value in loss.items():
        error = (row[name] - row["dense"]).std(ddof=1) * len(row[name]) ** 0.5 / row["labels"].sum()
        line = f"  {name:8} {value:.4f} nats a token, {value - loss['dense']:+.4f} ± {error:.4f}"
        if "5 pairs" in loss:
            line += (
                f", {(loss['5 pairs'] - value) / (loss['5 pairs'] - loss['dense']):.0%} of the gain"
            )
        print(line, flush=True)


def seconds(work):
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def pass_cost(network, framing, pairs, tokens, trains, threads, results):
    """In a process of its own: the seconds of one pass, and the MiB that it adds."""
    torch.set_num_threads(threads)
    memory.reuse_freed_memory()

    def run(length):
        with torch.set_grad_enabled(trains):
            loss = network.train(trains)(network.batch([cut(pairs, framing, length)[0]], framing))
            return loss.sum().backward() if trains else loss

    run(1500)
    idle = psutil.Process().memory_info().rss
    spent = min(seconds(lambda: run(tokens)) for _ in range(2 if tokens < 10_000 else 1))
    results.put((spent, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - idle) / 2**20))


@torch.no_grad()
def decoding_seconds(network, framing, pairs, tokens, beam):
    """The median time of 30 steps after a source of 40 tokens, prompt and commit included."""
    window, rounds = cut(pairs, framing, tokens)[0], 5
    source, target = np.arange(100, 140), list(range(200, 230))
    decoder = Decoder(network.eval(), [window.source + [source] * (rounds + 1)], beam, framing)
    for ids in window.target:
        decoder.commit([0], [ids.tolist()])

    def sentence():
        first = decoder.begin([0], [len(target) + 1])
        decoder.admit(np.arange(1))
        for token in first[0], *target:
            decoder.select(torch.zeros(beam, dtype=torch.long), np.zeros(beam, int))
            decoder.step(torch.full([beam], token))
        decoder.commit([0], [target])

    return median(seconds(sentence) for _ in range(rounds))


def report_speed(engine, graph, documents, flags, threads):
    changes = {"decoder_layers": flags.layers, "dropout": 0.0}
    dense = on_graph(
        engine.networks[0], {"_target_": BUILT_IN["dense"]}, **changes, max_positions=2**20
    )
    networks = dense, on_graph(engine.networks[0], graph, **changes)
    words = len(dense.target_embedding)
    pairs = [(source % words, target % words) for own in documents for source, target in own]
    parts = ("source_prefix", "source_suffix", "opening", "separator")
    framing = replace(
        engine.framing, **{n: tuple(i % words for i in getattr(engine.framing, n)) for n in parts}
    )
    processes = multiprocessing.get_context("fork")
    for tokens, trains in [(n, trains) for n in flags.lengths for trains in (False, True)]:
        results = processes.SimpleQueue()
        for network in networks:
            arguments = network, framing, pairs, tokens, trains, threads, results
            (child := processes.Process(target=pass_cost, args=arguments)).start()
            child.join()
            assert child.exitcode == 0
        (theirs, their_peak), (ours, peak) = results.get(), results.get()
        print(
            f"{'Training' if trains else 'Scoring'} {cut(pairs, framing, tokens)[1][-1]} tokens: "
            f"{theirs / ours:.2f} times as fast ({ours:.2f} s against {theirs:.2f}), in "
            f"{peak:.0f} MiB against {their_peak:.0f}",
            flush=True,
        )
    torch.set_num_threads(threads)
    for beam in 1, 5:
        lengths = 2048, max(flags.lengths)
        early, late = (decoding_seconds(networks[1], framing, pairs, n, beam) for n in lengths)
        print(
            f"A sentence, beam {beam}: {late:.3f} s after {lengths[1]} tokens, "
            f"{late / early:.2f} times that after 2048"
        )
    matmul_flops()


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("what", choices=["loss", "speed"])
    parser.add_argument("model")
    parser.add_argument("--source", type=Path, required=True, help="documents, between blank lines")
    parser.add_argument("--reference", type=Path, required=True)
    parser.add_argument("--budget", type=int, help="graph.budget")
    parser.add_argument("--tokens", type=int, default=7000)
    parser.add_argument("--lengths", type=int, nargs="+", default=[8192, 32_768])
    parser.add_argument("--layers", type=int, default=3)
    flags, threads = parser.parse_args(), torch.get_num_threads()
    if flags.what == "speed":
        torch.set_num_threads(1)  # A process that has started its threads cannot fork.
    translator = mtgraph.load(flags.model)
    subwords = translator.model.subwords
    sources, targets = (
        path.read_text("utf-8").strip().split("\n\n") for path in (flags.source, flags.reference)
    )
    documents = [
        [
            (np.array(source), np.array(target))
            for source, target in zip(
                subwords.source.encode(one.split("\n")),
                subwords.target.encode(other.split("\n")),
                strict=True,
            )
        ]
        for one, other in zip(sources, targets, strict=True)
    ]
    graph = {"_target_": BUILT_IN["routed"]} | ({"budget": flags.budget} if flags.budget else {})
    if flags.what == "loss":
        report_losses(translator.engine, graph, documents, flags.tokens)
    else:
        report_speed(translator.engine, graph, documents, flags, threads)


if __name__ == "__main__":
    main()
