"""A vocabulary that is not one corpus's own: another run's, or that of several directions."""

import logging
from contextlib import suppress
from itertools import chain
from pathlib import Path

from mtgraph import storage
from mtgraph.config.dataset import DatasetConfig
from mtgraph.config.directions import Direction
from mtgraph.data import cache
from mtgraph.data.encode import vocabulary_text
from mtgraph.data.sources.resolve import Sources
from mtgraph.errors import UserError
from mtgraph.tokenizers.subwords import DESCRIPTION, NewRows, Subwords, train_subwords

log = logging.getLogger(__name__)


def borrowed(config: DatasetConfig) -> Subwords | None:
    """That of `dataset.vocab_from`."""
    if not config.vocab_from:
        return None
    path = Path(config.vocab_from).expanduser()
    holders = [path, path / "model", *sorted(path.glob("checkpoints/step-*"))]
    folder = next((folder for folder in holders if (folder / DESCRIPTION).is_file()), None)
    if folder is None:
        raise UserError(
            f"dataset.vocab_from={config.vocab_from} holds no vocabulary. Name a run folder, a "
            "checkpoint or a model folder."
        )
    subwords = Subwords.load(folder)
    if config.joint_vocab and not subwords.joint:
        raise UserError(f"{path} has a vocabulary for each side. Add dataset.joint_vocab=false.")
    return subwords


def learn_jointly(directions: list[Sources], cache_dir: Path, identity: object) -> Subwords:
    """From an equal sample of each direction, so that a small one gets its words too."""
    config = directions[0].config
    folder = cache_dir / "prepared" / cache.digest(["vocabulary", identity])[:32] / "data"
    with suppress(storage.DamagedError):
        return Subwords.load(folder)
    with cache.sole_writer(folder.parent):
        with suppress(storage.DamagedError):
            return Subwords.load(folder)
        log.info("Learning one vocabulary for %d directions.", len(directions))
        pairs = max(1, config.vocab_sample // len(directions))
        texts = [vocabulary_text(own.corpora, own.config, pairs) for own in directions]
        sides = [[line for text in texts for line in text[side]] for side in (0, 1)]
        if config.joint_vocab:
            sides = [list(chain(*sides)), []]
        # A sentence that several directions share, as in a multi-parallel corpus, counts once.
        source, target = (list(dict.fromkeys(side)) for side in sides)
        subwords = train_subwords(source, target, config.vocab_size, config.joint_vocab)
        with storage.atomic_folder(folder) as partial:
            subwords.save(partial)
    return subwords


def for_dataset(subwords: Subwords, config: DatasetConfig) -> tuple[Subwords, list[NewRows]]:
    """With the tags that the dataset needs, framed for its first direction; and the new rows."""
    directions = config.directions
    grown, rows = subwords.with_tags([d.target for d in directions], config.corpus_tags)
    asked: dict[object, Direction] = {}
    for direction in directions:
        request = direction.source, grown.for_languages(*direction).framing
        if (other := asked.setdefault(request, direction)) != direction:
            raise UserError(
                f"This pretrained model has no tags that tell {other} from {direction}. Start "
                "from a multilingual one, or add finetune.new_vocabulary=true."
            )
    return grown.for_languages(*directions[0]), rows
