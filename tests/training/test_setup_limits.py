import pytest
from small_runs import trainer_for

from mtgraph.data.joined import sampled
from mtgraph.errors import UserError

DOCUMENTS = "dataset=toy_documents", "model.positions=absolute", "model.absolute=learned"


def test_windows_past_a_learned_table_are_refused_at_the_start(tmp_path, cache):
    keys = *DOCUMENTS, "model.max_positions=48"
    with pytest.raises(UserError, match=r"table of 48 positions.*Lower dataset\.context"):
        trainer_for(tmp_path, cache, *keys, dataset__context=200)
    assert trainer_for(tmp_path, cache, *keys, dataset__context=0).progress.step == 0


def test_a_sample_of_the_dev_set_keeps_texts_ids_and_documents_together(tmp_path, cache):
    data = trainer_for(tmp_path, cache, *DOCUMENTS).data
    whole, sample = data.dev, sampled(data.dev, 20)
    assert 10 < len(sample) < 30 and sample.has_documents
    windows = sample.windows([[n, n, n + 1] for n in range(len(sample))])
    assert (
        data.subwords.source.decode([w.source[0].tolist() for w in windows]) == sample.source_text()
    )
    targets = [sample.target[n].tolist() for n in range(len(sample))]
    assert data.subwords.target.decode(targets) == sample.reference_texts()[0]
    openings = {whole.source_text()[n] for n in whole.document_starts}
    assert {sample.source_text()[n] for n in sample.document_starts} <= openings
