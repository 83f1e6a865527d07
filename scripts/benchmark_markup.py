"""How well emphasis and links land, given a right translation, for an English-German model.

    python scripts/benchmark_markup.py RUN [--dev]

The pairs are model-labelled. The baseline gives a span the same share of the sentence as it had.
"""

import argparse
import re

import mtgraph
from mtgraph.formatted import document
from mtgraph.formatted.projection import project

DEV = """
Read *the guide* before you start. | Lies *die Anleitung*, bevor du beginnst.
The *red car* stands in front of the house. | Das *rote Auto* steht vor dem Haus.
You must *not* delete the folder. | Sie dürfen den Ordner *nicht* löschen.
We have *bought* a new lamp for the kitchen. | Wir haben eine neue Lampe für die Küche *gekauft*.
Please send *an email to our team*. | Bitte senden Sie *eine E-Mail an unser Team*.
*Warning:* the file is too large. | *Warnung:* Die Datei ist zu groß.
My brother saw *an old church* yesterday. | Mein Bruder hat gestern *eine alte Kirche* gesehen.
This option is *much faster* on large files. | Diese Option ist bei großen Dateien *viel schneller*.
See the *list of languages* for details. | Einzelheiten finden Sie in der *Liste der Sprachen*.
The government wants to raise *taxes* next year. | Die Regierung will die *Steuern* bald erhöhen.
Click on *Settings* and choose a password. | Klicken Sie auf *Einstellungen* und wählen Sie eins.
If it is warm, *we will go to the beach*. | Wenn es warm ist, *gehen wir an den Strand*.
Children under *twelve years* travel for free. | Kinder unter *zwölf Jahren* reisen kostenlos.
All prices include *value added tax*. | Alle Preise enthalten *Mehrwertsteuer*.
It is *very* important to save your work. | Es ist *sehr* wichtig, Ihre Arbeit zu speichern.
The train leaves *at eight o'clock* today. | Der Zug fährt heute *um acht Uhr* ab.
"""
TEST = """
You can *download* the program here. | Sie können das Programm hier *herunterladen*.
I know that she reads *the newspaper* daily. | Ich weiß, dass sie täglich *die Zeitung* liest.
*Never* share your password with others. | Teilen Sie Ihr Passwort *niemals* mit anderen.
The *new version* has fewer errors. | Die *neue Version* hat weniger Fehler.
We will meet in Berlin *on Monday*. | Wir treffen uns *am Montag* in Berlin.
Please read our *terms of use* first. | Bitte lesen Sie zuerst unsere *Nutzungsbedingungen*.
He has *lost* his keys again. | Er hat seine Schlüssel wieder *verloren*.
The museum is *closed* in winter. | Das Museum ist im Winter *geschlossen*.
She gave the book to *her sister*. | Sie gab *ihrer Schwester* das Buch.
*Note:* this step takes an hour. | *Hinweis:* Dieser Schritt dauert eine Stunde.
The water is *too cold* for swimming. | Das Wasser ist zum Schwimmen *zu kalt*.
Questions are answered in *the forum*. | Fragen werden in *dem Forum* beantwortet.
They want to build *a bridge over the river*. | Sie wollen *eine Brücke über den Fluss* bauen.
Only *registered users* can write comments. | Nur *registrierte Benutzer* können kommentieren.
The doctor came *because the child was ill*. | Der Arzt kam, *weil das Kind krank war*.
We need *more time* for this task. | Wir brauchen für diese Aufgabe *mehr Zeit*.
The *president* will visit France in May. | Der *Präsident* wird im Mai Frankreich besuchen.
You should *always* make a copy. | Sie sollten *immer* eine Kopie machen.
I have not seen *this film* yet. | Ich habe *diesen Film* noch nicht gesehen.
The shop sells *fresh bread* and milk. | Der Laden verkauft *frisches Brot* und Milch.
"""


def marked_words(text: str) -> set[int]:
    before, inside, _ = (len(re.findall(r"[\w'-]+", part)) for part in text.split("*"))
    return set(range(before, before + inside))


def in_proportion(source: str, target: str) -> set[int]:
    words, own = (
        [len(re.findall(r"[\w'-]+", text)) for text in (source, target)],
        marked_words(source),
    )
    return {n for n in range(words[1]) if int((n + 0.5) * words[0] / words[1]) in own}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("--dev", action="store_true", help="the pairs to tune on")
    flags = parser.parse_args()
    translator = mtgraph.load(flags.run)
    lang = translator.model.source_lang
    rows = (DEV if flags.dev else TEST).strip().splitlines()
    pairs = [row.split(" | ")[:: 1 if lang == "en" else -1] for row in rows]
    cases = [
        (document.read(s, "markdown", lang, s).sentences[0], t.replace("*", "")) for s, t in pairs
    ]
    ours = list(map(marked_words, project(translator, cases)))
    right = [marked_words(target) for _, target in pairs]
    for name, found in ("ours", ours), ("baseline", [in_proportion(*pair) for pair in pairs]):
        exact = sum(map(set.__eq__, found, right))
        touching = sum(bool(a & b) for a, b in zip(found, right, strict=True))
        print(f"{name}: of {len(pairs)} spans, {exact} are exact and {touching} have a right word")


if __name__ == "__main__":
    main()
