"""A dataset's vocabulary: learnt or borrowed, and given the tags that the dataset needs."""

from itertools import chain
from pathlib import Path

from mtgraph.config.dataset import DatasetConfig
from mtgraph.config.directions import Direction
from mtgraph.data.survey import Survey
from mtgraph.errors import UserError
from mtgraph.tokenizers.subwords import DESCRIPTION, NewRows, Subwords, train_subwords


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


def learn(surveys: list[Survey], config: DatasetConfig) -> Subwords:
    """From an equal sample of each direction, so that a small one gets its words too."""
    samples = [list(survey.sample()) for survey in surveys]
    if not all(samples):
        raise UserError(
            "No training pair has text on both sides and is in neither dev nor test. Check the "
            "files and languages. To train on dev and test, set dataset.exclude_held_out=false."
        )
    source, target = ([pair[side] for pair in chain(*samples)] for side in (0, 1))
    if len(surveys) > 1:
        sides = (source + target, []) if config.joint_vocab else (source, target)
        # A sentence that several directions share, as in a multi-parallel corpus, counts once.
        source, target = (list(dict.fromkeys(side)) for side in sides)
    del samples
    return train_subwords(source, target, config.vocab_size, config.joint_vocab)


def for_dataset(subwords: Subwords, config: DatasetConfig) -> tuple[Subwords, list[NewRows]]:
    """With the tags that the dataset needs, framed for its first direction; and the new rows."""
    directions = config.directions
    grown, rows = subwords.with_tags([d.target for d in directions], config.corpus_tags)
    asked: dict[object, Direction] = {}
    for direction in directions:
        request = direction.source, grown.for_languages(*direction).framing
        if (other := asked.setdefault(request, direction)) != direction:
            if grown.is_prompted:
                raise UserError(
                    f"The prompt does not tell {other} from {direction}. Give a finetune.prompt "
                    "with {target_lang}, and name each language once."
                )
            raise UserError(
                f"This pretrained model has no tags that tell {other} from {direction}. Start "
                "from a multilingual one, or add finetune.new_vocabulary=true."
            )
    return grown.for_languages(*directions[0]), rows
