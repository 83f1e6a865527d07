"""Against COMET's own loader and `predict`, on small models with random weights.

The package pins old libraries, so these run in an environment of their own: pip install ".[comet]"
"""

import os
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
import yaml
from command_line import call
from small_models import LINES, saved_model

from mtgraph.errors import UserError
from mtgraph.metrics import metric_named
from mtgraph.metrics.metric import Metric
from mtgraph.translation.translator import Translator

needs_comet = pytest.mark.skipif(not find_spec("comet"), reason="COMET is not installed")
SOURCES, HYPOTHESES, REFERENCES = LINES * 4, [*LINES[1:], ""] * 4, sorted(LINES * 4)


def comet_folder(folder, kind="RegressionMetric", **settings):
    import comet.models
    import pytorch_lightning
    import tokenizers
    import transformers

    (folder / "checkpoints").mkdir()
    tokens = ["<s>", "<pad>", "</s>", "<unk>", *sorted(set("".join(LINES)))]
    letters = tokenizers.Tokenizer(tokenizers.models.Unigram([(t, -1.0) for t in tokens], 3))
    letters.post_processor = tokenizers.processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
    tokenizer = transformers.XLMRobertaTokenizerFast(tokenizer_object=letters)
    tokenizer.save_pretrained(folder)
    shape = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    transformers.XLMRobertaConfig(len(tokenizer), **shape, initializer_range=0.5).save_pretrained(
        folder
    )
    torch.manual_seed(0)
    settings |= {"pretrained_model": str(folder), "load_pretrained_weights": False}
    network = getattr(comet.models, kind)(hidden_sizes=[8], **settings)
    described = dict(network.hparams)
    (folder / "hparams.yaml").write_text(yaml.safe_dump(described))
    checkpoint = {"state_dict": network.state_dict(), "hyper_parameters": described}
    checkpoint["pytorch-lightning_version"] = pytorch_lightning.__version__
    torch.save(checkpoint, folder / "checkpoints/model.ckpt")
    return folder


def predicted(folder, hypotheses):
    import comet

    network = comet.load_from_checkpoint(folder / "checkpoints/model.ckpt")
    rows = zip(SOURCES, hypotheses, REFERENCES, strict=True)
    samples = [{"src": source, "mt": line, "ref": reference} for source, line, reference in rows]
    return network.predict(samples, gpus=0, num_workers=0, progress_bar=False)


@needs_comet
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("RegressionMetric", {"layer_transformation": "sparsemax", "layer_norm": False}),
        ("RegressionMetric", {}),
        ("ReferencelessRegression", {}),
        ("UnifiedMetric", {"input_segments": ["mt", "src", "ref"]}),
    ],
)
def test_the_scores_are_those_of_comets_predict(tmp_path, kind, settings):
    metric = metric_named(f"comet:{comet_folder(tmp_path, kind, **settings)}", "de", device="cpu")
    statistics = metric.statistics(SOURCES, HYPOTHESES, [REFERENCES])
    theirs = predicted(tmp_path, HYPOTHESES)
    assert metric.sentence_scores(statistics).tolist() == pytest.approx(theirs.scores, abs=1e-5)
    assert metric.score(statistics) == pytest.approx(theirs.system_score, abs=1e-5)
    assert statistics[:, 0].std() > 1e-3
    plain = Metric.pair_scores(metric, LINES[0], LINES)
    assert metric.pair_scores(LINES[0], LINES) == pytest.approx(plain, abs=1e-5)


@needs_comet
def test_comet_is_a_column_and_chooses_among_candidates(tmp_path, capfd, monkeypatch):
    monkeypatch.chdir(comet_folder(tmp_path))
    for name, lines in {"en": SOURCES, "de": REFERENCES, "a": HYPOTHESES, "b": SOURCES}.items():
        Path(name).write_text("".join(f"{line}\n" for line in lines))
    printed = call(capfd, "compare", "a", "b", "--source=en", "--reference=de", "--metrics=comet:.")
    assert f"{predicted(tmp_path, HYPOTHESES).system_score:.4f}  baseline" in printed.out
    assert printed.err == ""

    translator, options = Translator(saved_model()), {"sample": True, "n_best": 6}
    texts = [candidate.text for candidate in translator.candidates([LINES[:1]], **options)[0][0]]
    best = Metric.pair_scores(metric_named("comet:.", "de"), LINES[0], texts).sum(1).argmax()
    chosen = translator.translate(LINES[:1], mbr=True, mbr_metric="comet:.", **options)
    assert chosen == [texts[best]]


@needs_comet
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda checkpoint: checkpoint.update(callback=os.getcwd), "more than tensors"),
        (lambda checkpoint: checkpoint["state_dict"].popitem(), "lacks the weight estimator"),
    ],
)
def test_a_checkpoint_with_code_or_without_a_weight_is_refused(tmp_path, change, message):
    path = comet_folder(tmp_path) / "checkpoints/model.ckpt"
    change(checkpoint := torch.load(path, weights_only=True))
    torch.save(checkpoint, path)
    with pytest.raises(UserError, match=message):
        metric_named(f"comet:{tmp_path}", "de").statistics(LINES, LINES, [LINES])


@pytest.mark.skipif(bool(find_spec("comet")), reason="COMET is installed")
def test_the_missing_package_is_named():
    with pytest.raises(UserError, match=r"pip install .*\[comet\]"):
        metric_named("comet", "de")
