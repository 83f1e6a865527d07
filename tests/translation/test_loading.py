import torch
from small_models import network, windows

from mtgraph.model.batch import make_batch
from mtgraph.translation.loading import store_by_column


@torch.no_grad()
def test_large_matrices_stored_by_column_give_the_same_logits():
    model = network("dense", 8192, "torch", ff_dim=8192, encoder_layers=1, decoder_layers=1)
    batch = make_batch(windows([(5, 7)]), model.topology)
    expected = model.logits(model.decode(batch))
    store_by_column(model)
    assert model.output_matrix.stride(0) == 1
    assert model.decoder_layers[0].feed_forward.output.weight.stride(0) == 1
    torch.testing.assert_close(model.logits(model.decode(batch)), expected, atol=1e-4, rtol=1e-4)
