from dataclasses import replace

import numpy as np
import pytest
from small_models import LINES, network, saved_model, windows

from mtgraph.analysis.attention_plot import draw_attention, mean_weights
from mtgraph.model.batch import make_batch
from mtgraph.tokenizers.protocol import Framing
from mtgraph.translation.translator import Translator


@pytest.mark.parametrize("graph", ["dense", "window"])
def test_each_panel_has_weights_on_its_own_edges_only(graph):
    model = network(graph)
    encoder, decoder, cross = mean_weights(
        model, make_batch(windows([(3, 2), (1, 1)]), model.topology)
    )
    assert [panel.shape for panel in (encoder, decoder, cross)] == [(6, 6), (5, 5), (5, 6)]
    assert np.isnan(encoder[0, 5]) == (graph == "window")
    assert np.isnan(decoder[np.triu_indices(5, 1)]).all()
    assert (
        np.isnan(cross).tolist() == [[False] * 4 + [True] * 2] * 3 + [[True] * 4 + [False] * 2] * 2
    )
    assert all(np.nansum(panel, 1) == pytest.approx(1) for panel in (encoder, decoder, cross))


def test_the_special_tokens_of_an_imported_model_are_drawn(tmp_path):
    model = saved_model()
    framing = Framing(source_prefix=(4 + 0xF8,), target_prefix=(4 + 0xF9,))
    model = replace(model, subwords=replace(model.subwords, framing=framing))
    draw_attention(Translator(model), LINES[:1], tmp_path / "a.svg")
    drawn = (tmp_path / "a.svg").read_text("utf-8")
    assert [drawn.count(f">&lt;{name}&gt;<") for name in ("0xF8", "0xF9")] == [3, 3]
