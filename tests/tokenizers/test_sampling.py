import numpy as np
from small_models import LINES, subwords

from mtgraph.tokenizers.sampling import SubwordSampler


def test_samples_spell_the_same_text_in_more_pieces():
    vocabulary, text = subwords().source, f"{LINES[1]} ☃ {LINES[3]}"
    ids, random = np.array(vocabulary.encode([text])[0]), np.random.default_rng(0)
    lengths = []
    for rate in (0, 0.1, 0.5, 1):
        samples = [SubwordSampler(vocabulary, rate).sample(ids, random) for _ in range(20)]
        assert set(vocabulary.decode(samples)) == {text}
        lengths.append(np.mean([len(sample) for sample in samples]))
    assert len(ids) == lengths[0] < lengths[1] < lengths[2] < lengths[3] == len(text.encode()) + 1
