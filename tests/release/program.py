"""A user's program, written against the manual of commit 30cee49. It must keep working as it is.

It runs in a folder that holds a copy of tests/stored/format-1.
"""

import csv
import json
import subprocess
import sys
from functools import reduce
from pathlib import Path

import yaml

import mtgraph
from mtgraph.errors import UserError
from mtgraph.graphs import bpt, dense, strided, window


def command(line, text=None):
    words = [sys.executable, "-m", "mtgraph", *line.split()]
    return subprocess.check_output(words, input=text, encoding="utf-8")


sources = Path("run/test.src").read_text("utf-8").splitlines()
expected = Path("run/test.hyp").read_text("utf-8").splitlines()

translator = mtgraph.load("run", "run/model", device="cpu", int8=False, trust=[])
assert translator.translate(sources, beam=5, length_penalty=1.0, batch_tokens=99) == expected
assert translator.translate_documents([sources]) == [expected]
[[found]] = translator.candidates([sources[:1]], n_best=3)
assert found[0].text == expected[0] and found[0].score >= found[1].score >= found[2].score
drawn = dict(sample=True, temperature=0.8, top_k=5, top_p=0.9, seed=3, n_best=2, mbr=True)  # noqa: C408
assert translator.translate(sources, **drawn) == translator.translate(sources, **drawn)
assert translator.score_documents([sources], [expected]) == [translator.score(sources, expected)]
try:
    mtgraph.load("nowhere")
    sys.exit("A missing run was opened.")
except UserError:
    pass

graphs = [
    bpt(16, False, k=4, clip=2),
    dense(4, True, max_distance=16),
    window(4, False, size=1, max_distance=16),
    strided(5, True, size=1, stride=3, max_distance=16),
]
assert [graph.num_edges() for graph in graphs] == [258, 10, 10, 11]
assert all(graph.edata["type"].max() < graph.type_count for graph in graphs)

command("average run --last 1 -o mean")
lines = command("translate mean --beam 5 --n-best 2 --documents --device cpu", sources[0] + "\n")
assert [line.split("\t")[0] for line in lines.splitlines()] == ["1", "1"]
scores = json.loads(
    command("evaluate run --source run/test.src --reference run/test.ref --tokenize 13a --json")
)
stored = json.loads(Path("run/results.json").read_text())["test"]
assert all(scores[key] == stored[key] for key in ("bleu", "chrf", "lowercased_bleu"))
[row] = csv.DictReader(command("compare run --format csv").splitlines())
assert abs(float(row["BLEU"]) - stored["bleu"]) <= 0.005

keys = """
seed=2 run_dir=x cache_dir=y init_from=run model=tiny graph=bpt_k1 graph.clip=3 optimizer=muon
dataset=custom dataset.path=corpus dataset.source_lang=en dataset.target_lang=de dataset.context=9
dataset.columns=[1,2] dataset.documents=none dataset.document_marker=x dataset.dev_size=9
dataset.dev_every=9 dataset.vocab_size=999 dataset.joint_vocab=false dataset.vocab_sample=9
dataset.max_length=99 dataset.max_ratio=3 model.encoder_layers=1 model.decoder_layers=1
model.dim=8 model.ff_dim=8 model.heads=2 model.norm=post model.positions=both model.tie=none
model.dropout=0 model.input_dropout=0 model.activation_dropout=0 model.attention_dropout=0
model.classifier_dropout=0 optimizer.peak_rate=0.1 optimizer.warmup_steps=1 optimizer.hold_steps=1
optimizer.decay_power=1 optimizer.decay_steps=9 optimizer.beta1=0.5 optimizer.beta2=0.5
optimizer.epsilon=1e-6 optimizer.weight_decay=0 trainer.max_steps=1e3 trainer.max_epochs=1
trainer.max_minutes=1 trainer.patience=1 trainer.batch_tokens=99 trainer.micro_batch_tokens=9
trainer.label_smoothing=0 trainer.clip_norm=1 trainer.clip_percentile=9 trainer.ema=true
trainer.r_drop=1 trainer.subword_sampling=0.1 trainer.log_every=1 trainer.eval_every=1
trainer.save_every=1 trainer.save_minutes=1 trainer.average_last=1 trainer.keep_last=2
trainer.nproc=2 trainer.precision=bf16 trainer.attention=dgl trainer.recompute=true
trainer.compile=true trainer.deterministic=true trainer.tensorboard=true decoding.beam=2
decoding.length_penalty=1 decoding.length_offset=0 decoding.max_length_ratio=1
decoding.max_length_extra=1 decoding.max_source_tokens=9 decoding.batch_tokens=9 cluster=slurm
cluster.nodes=2 cluster.gpus_per_node=2 cluster.cpus_per_task=2 cluster.memory_gb=9
cluster.minutes=9 cluster.partition=p cluster.account=a cluster.container=c.sif
wandb.mode=offline wandb.project=p wandb.entity=e wandb.log_model=true
"""
config = yaml.safe_load(command(keys + " --cfg job"))
groups = {"model": None, "graph": ("k", 1), "optimizer": ("name", "muon")}
groups |= {"dataset": ("name", "custom"), "cluster": ("name", "slurm")}
for key, _, text in (setting.partition("=") for setting in keys.split()):
    found = reduce(dict.__getitem__, key.split("."), config)
    if key in groups:  # Every key that model=tiny brings is overridden.
        assert not groups[key] or groups[key] in found.items(), key
    elif isinstance(found, str):
        assert text in (found, Path(found).name), (key, found)
    else:
        assert found == json.loads(text), (key, found)
