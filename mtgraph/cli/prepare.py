"""usage: mtgraph prepare [KEY=VALUE...]

Download, read, clean and encode a corpus. Print a table of what is in it, and three pairs as they
were read. Training does the same first, and shares the cache, so this command is optional. Pairs
that are also in the dev or test set are left out of training, and counted.

examples:
  mtgraph prepare dataset=multi30k
  mtgraph prepare dataset=multi30k 'dataset.pairs=[en-de,en-fr]'
  mtgraph prepare dataset=custom dataset.path=corpus dataset.source_lang=en dataset.target_lang=fr
  mtgraph prepare dataset=custom dataset.path=crawl.tsv 'dataset.columns=[3,4]'
  mtgraph prepare dataset=custom dataset.path=corpus 'dataset.test={source:t.en,target:[a.de,b.de]}'

keys (every key of training is accepted):
  dataset=NAME           toy, toy_documents, multi30k, iwslt, iwslt14, iwslt17, wmt or custom
  dataset.path=PATH      a folder, an archive or one file; nothing is downloaded
  dataset.source_lang=L  any language code, such as de, pt-BR or tha_Thai; also .target_lang
  dataset.pairs=[A-B,..] several directions for one model, in place of those two
  dataset.train=FILES    the files, where their names do not say it; also .dev and .test
  dataset.columns=[S,T]  a table's source and target columns, by name or by number from 1
  dataset.translator=B   whose references to read from WMT's XML, or all (default: A)
  dataset.documents=M    auto, blank (a file without blank lines is one document) or none
  dataset.urls=[URL,..]  files to download, in place of dataset.path
  dataset.parser=NAME    parse the source with this spaCy pipeline, such as en_core_web_sm
  dataset.vocab_size=N   the number of subwords
  dataset.vocab_from=RUN take this run's subwords, and learn none
  dataset.max_length=N   training pairs with more subwords on a side are dropped
  init_from=MODEL        encode with this model's vocabulary, as fine-tuning it will
  cache_dir=DIR          where downloads and prepared data are kept
  -m                     prepare for each value of a list, as in dataset.vocab_size=4000,8000

formats: parallel text, TSV, CSV, JSON, Parquet, TMX, XLIFF, CoNLL-U, and the XML and SGML of WMT
and WIT3. Any may lie in a zip or tar archive, and all but Parquet may be compressed.
"""

import sys
from pathlib import Path

from mtgraph.cli.hydra.compose import composed_config, expand, inherit
from mtgraph.cli.hydra.overrides import split_arguments
from mtgraph.errors import UserError

FLAGS = ("-m", "--multirun", "--config-dir", "-cd", "--config-name", "-cn")


def main(arguments: list[str]) -> None:
    flags, overrides = split_arguments(arguments)
    if "-h" in flags or "--help" in flags:
        print(__doc__)
        return
    for flag in flags:
        if flag.startswith("-") and flag.partition("=")[0] not in FLAGS:
            raise UserError(f"prepare has no flag {flag}. Write KEY=VALUE, as in dataset=wmt.")
    jobs = [composed_config(job, flags) for job in expand(overrides)]
    configs = [inherit(job, job.hydra, None)[0] for job in jobs]

    from mtgraph.data.prepare import prepare

    for config in configs:
        subwords = None
        if config.init_from:
            from mtgraph.training.fine_tuning import read_initial_model

            subwords = read_initial_model(config).subwords
        data = prepare(config.dataset, Path(config.cache_dir), subwords)
        examples = data.examples(config.dataset.source_lang, config.dataset.target_lang)
        # A terminal may lack the corpus's script.
        encoding = sys.stdout.encoding or "utf-8"
        print(f"{data.table()}\n\n{examples.encode(encoding, 'backslashreplace').decode(encoding)}")
