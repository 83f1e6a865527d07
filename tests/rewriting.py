"""A small model whose translations are a function of the text. Its scores are the network's."""

from small_models import saved_model

from mtgraph.translation.request import Candidate, Translation
from mtgraph.translation.translator import Translator


class Rewriting(Translator):
    """calls: the documents of each."""

    def __init__(self, rewrite=str, **languages):
        model = saved_model("dense")
        vars(model).update(languages)
        super().__init__(model)
        self.rewrite, self.calls = rewrite, []

    def translations(self, documents, line_numbers=None, **options):
        self.calls.append(documents)
        return [
            [Translation([Candidate(self.rewrite(line), 0.0)], [], []) for line in document]
            for document in documents
        ]
