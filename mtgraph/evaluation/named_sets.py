"""sacreBLEU's test sets, such as wmt14. It downloads them, and keeps them in its own folder."""

import logging
import shlex
from pathlib import Path

from sacrebleu import DATASETS
from sacrebleu.utils import SACREBLEU_DIR

from mtgraph.data.languages import code_of
from mtgraph.errors import UserError, suggest
from mtgraph.evaluation.test_sets import TestSet

log = logging.getLogger(__name__)


def read_named_set(name: str, languages: tuple[str, str]) -> TestSet:
    """The lines that `sacrebleu -t NAME -l PAIR` scores against."""
    if name not in DATASETS:
        raise UserError(f"sacreBLEU has no test set {name}. {suggest(name, DATASETS)}")
    dataset, folder = DATASETS[name], Path(SACREBLEU_DIR, name)
    spellings = "-".join(languages), "-".join(map(code_of, languages))
    pair = next((pair for pair in spellings if pair in dataset.langpairs), None)
    if not pair:
        raise UserError(
            f"{name} has no {spellings[0]}, but {', '.join(dataset.langpairs)}. Choose with "
            "--source-lang and --target-lang."
        )
    if not folder.exists():
        log.info(f"Downloading {name} to {folder}")
    logging.getLogger("sacrebleu").setLevel(logging.WARNING)
    command = shlex.join(["sacrebleu", "--download", name, "-l", pair])
    remedy = (
        f"Delete {folder} and try again. Without a network, run `{command}` elsewhere and copy "
        "that folder."
    )
    try:
        files = dict(zip(dataset.fieldnames(pair), dataset.get_files(pair), strict=True))
        sources, documents = _lines(files["src"]), _lines(files.get("docid"))
        references = list(map(_lines, dataset.get_reference_files(pair)))
    except (Exception, SystemExit) as error:  # sacreBLEU exits on a wrong checksum.
        reason = "see above" if isinstance(error, SystemExit) else getattr(error, "reason", error)
        raise UserError(f"sacreBLEU cannot get {name} ({reason}). {remedy}") from error
    if not references:
        raise UserError(f"{name} has no references for {pair}. Choose another test set.")
    if not sources or any(len(stream) != len(sources) for stream in references):
        raise UserError(f"The files of {name} differ in their number of lines. {remedy}")
    starts = [n for n, document in enumerate(documents) if not n or document != documents[n - 1]]
    has_documents = len(documents) == len(sources) and len(starts) < len(sources)
    return TestSet(sources, references, [], starts if has_documents else None)


def _lines(path: str | None) -> list[str]:
    return Path(path).read_bytes().decode().split("\n")[:-1] if path else []
