"""Why a row is unusual, and where the fit rows' text may be."""

import json
from dataclasses import replace
from itertools import product

import numpy as np
import pyarrow as pa
import pytest

import raybatch
from raybatch.commands.redraw import redraw
from raybatch.commands.rows import read_rows
from raybatch.detector.usage import Usage, learn
from raybatch.groups.words import words_of
from raybatch.report.context import ReportContext
from raybatch.report.explain import examples
from raybatch.report.explain.reasons import diagnose, reasons
from raybatch.store.output import Output
from tests.jobs import numbers, sentences, write
from tests.report.stored import holders

OPENINGS = ["where is", "can you send", "i want to return", "please cancel"]
FIT = [
    f"{opening} the {thing} that i ordered {day}"
    for opening, thing, day in product(OPENINGS, ["lamp", "kettle"], ["today", "last week"])
]
ROWS = {
    "xkqz jvvwp asdfgh qwrt": "gibberish",
    '<div class="nav"><a href="/">Home</a></div>': "HTML or XML",
    "select name from users where id = 3": "SQL",
    'Traceback (most recent call last):\n  File "a.py", line 1\n    main()': "a traceback",
    "def add(a, b):\n    return a + b": "code",
    '{"user": 4, "event": "click"}': "JSON",
    "ordered the is today i where lamp that": "shuffled words",
    "Wo ist das Paket, das ich bestellt habe?": "another language (German)",
    "Где моя посылка?": "another script (Cyrillic)",
    "lamp lamp lamp lamp lamp lamp": "repetition",
    "which mortgage has the lowest interest of all": None,
    "please select the lamp from my basket and update the order": None,
    "where is the lamp that i ordered today": None,
}


def context(fit):
    usage = Usage.from_arrays(learn(fit)) if fit else None
    parts = ["ood_order", "ood_vocabulary"]
    calibration = dict.fromkeys(["ood", *parts], np.linspace(0, 1, 99))
    return ReportContext(["ood"], {"ood": parts}, calibration, "ood", 0.01, 0, usage=usage)


def flagged(count, **scores):
    row = {"ood": 9.0, "p_value": 0.01, "ood_order": 3.0, "ood_vocabulary": 0.0} | scores
    return pa.table({name: np.full(count, value) for name, value in row.items()})


def nearest(job):
    return {row["id"]: row["nearest"] for row in read_rows(job["output"]).to_pylist()}


def test_each_kind_of_row_has_its_own_reason():
    assert reasons(list(ROWS), flagged(len(ROWS)), context(FIT)) == list(ROWS.values())


@pytest.mark.parametrize("text", [text for text in ROWS if ROWS[text] and "ordered" not in text])
def test_what_the_fit_rows_have_is_no_reason(text):
    assert reasons([text], flagged(1), context([*FIT, text])) != [ROWS[text]]


@pytest.mark.parametrize("scores", [{"ood_vocabulary": 2.0}, {"p_value": 0.05}])
def test_a_row_with_rare_words_or_no_flag_is_not_called_shuffled(scores):
    text = "ordered the is today i where lamp that"
    assert reasons([text], flagged(1, **scores), context(FIT)) == [None]


def test_a_language_is_named_unless_the_fit_rows_have_it_or_none_that_can_be_told():
    french = [f"Où est le colis que j'ai commandé pour {who} ?" for who in ("ma mère", "mon frère")]
    other_french = ["Nous voudrions résilier notre abonnement avant la fin du mois prochain."]
    keywords = [f"sku{n} qty{n}" for n in range(9)]

    def language(texts, fit):
        return Usage.from_arrays(learn(fit)).foreign_language(texts)

    assert language(french, FIT) == "French"
    assert language(french, other_french) is language(french, FIT + other_french) is None
    assert language(french, keywords) is None
    assert language(["Моя посылка до сих пор не пришла, что мне делать?"], keywords) == "Russian"
    assert language(["which mortgage has the lowest interest of all"], FIT) is None


def test_the_words_to_blame_are_those_that_the_fit_rows_lack():
    [reason] = diagnose(["where is the mortgage broker contract"], flagged(1), context(FIT))
    assert reason.words == ["mortgage", "broker", "contract"]


def test_failed_and_ordinary_rows_and_an_older_detector():
    scores = flagged(3, ood=[np.nan, 0.5, 9.0], p_value=[np.nan, 0.5, 0.01])
    given = reasons([None, "a lamp", "<p>a</p>"], scores, context(None))
    assert given == [None, "nothing unusual", None]
    assert reasons([], scores[:0], context(FIT)) == []


def test_a_permuted_row_is_not_judged_by_the_text_from_before_its_shuffle():
    permuted = replace(context(FIT), is_permuted=True)
    assert reasons(["which mortgage"], flagged(1), permuted) == ["shuffled words"]


def test_new_flagged_rows_are_listed_before_the_highest():
    rows = pa.table({"key": range(100), "ood": -np.arange(100.0), "new": np.arange(100) >= 97})
    listed = examples.merge_flagged([rows[:50], None, rows[50:]], "ood", 5)
    assert listed["key"].to_pylist() == [97, 98, 99, 0, 1]


def test_a_group_in_another_language_is_named_so_and_its_rows_have_days_and_slices(job, tmp_path):
    things = ["commande", "facture", "livraison", "garantie", "réservation", "demande"]
    french = [
        f"Bonjour, je voudrais savoir où en est la {thing} de {who}, s'il vous plaît"
        for thing, who in product(things, ["ma mère", "mon frère", "notre voisine", "son oncle"])
    ]
    things = ["lamp", "kettle", "chair", "table", "mirror", "carpet", "pillow", "clock"]
    days = ["today", "last week", "yesterday", "for my mother", "in the sale", "with my card"]
    english = [f"{o} the {t} that i ordered {d}" for o, t, d in product(OPENINGS, things, days)]
    night = [{"text": text, "app": "web", "at": "2025-03-01"} for text in english[::4]]
    night += [{"text": text, "app": "ios", "at": "2025-03-02"} for text in french]
    del job["calibration"], english[::4]
    job |= {"scores": ["ood"], "fit": {"table": english}, "flag": {"rate": 0.05}}
    job["datasets"] = {"new": {"table": night, "by": ["app"], "time": "at"}}
    report = raybatch.run(job)
    [group] = report["groups"]["new"]
    assert (group["language"], group["since"]) == ("French", "2025-03-02")
    assert group["slices"][0] == {"column": "app", "value": "ios", "rows": 24}
    assert (group["days"][-1]["day"], group["days"][-1]["rows"]) == ("2025-03-02", 24)
    assert set(group["words"]) <= set(words_of(" ".join(french))) - {"de", "la", "je", "en"}
    assert any("group 1 (in French: " in finding["sentence"] for finding in report["findings"])


def test_the_nearest_fit_row_is_kept_apart_from_the_detector_and_only_with_examples(
    job, tmp_path, model_calls, cli
):
    familiar = "PRIVATE lid 77 is late"
    job |= {"scores": ["ood"], "fit": write(tmp_path / "f.parquet", [familiar, *sentences(40, 0)])}
    write(tmp_path / "new.parquet", [familiar.replace("PRIVATE", "PRIVATF"), *numbers(2, 0)])

    raybatch.run(job | {"report": {"examples": 0}})
    assert holders(job["output"], "PRIVATE") == set()
    model_calls.clear()
    report = raybatch.run(job)
    assert [e["nearest"] for e in report["examples"]["new"] if e["id"] == 0] == [familiar]
    assert nearest(job)[0] == familiar
    assert holders(job["output"], "PRIVATE") == {
        "examples",
        "report.json",
        "report.html",
        "reports",
    }
    assert model_calls == []
    assert json.loads(json.dumps(redraw(Output(job["output"]))["examples"])) == report["examples"]
    (texts := tmp_path / "texts.txt").write_text(familiar)
    assert cli("forget", job["output"], "--texts", texts).exit_code == 0
    assert nearest(job)[0] in sentences(40, 0) and holders(job["output"], "PRIVATE") == set()
    report = raybatch.run(job | {"report": {"examples": 0}})
    assert (report["flagged_rows"], report["failed_rows"]) == ({}, {})
    assert "nearest" not in read_rows(job["output"]).column_names
    assert holders(job["output"], "PRIVATE") == set()
