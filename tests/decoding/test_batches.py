from mtgraph.decoding.batches import in_batches


def test_batches_fill_the_budget_longest_first_and_results_keep_the_items_order():
    items, batches = ["bb", "a", "eeeeeee", "ccc", "d"], []

    def work(batch):
        batches.append(batch)
        return [item.upper() for item in batch]

    assert in_batches(work, items, list(map(len, items)), 5) == [item.upper() for item in items]
    assert batches == [["eeeeeee"], ["ccc", "bb"], ["a", "d"]]
    assert in_batches(work, [], [], 5) == []
