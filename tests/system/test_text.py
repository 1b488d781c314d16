"""Encoding and translation lose no text, and validation pairs are absent from training."""

import json
import shutil

import pytest
import sentencepiece

import factories
from conmt_fast import api
from conmt_fast.config.options import SearchOptions, TrainConfig
from conmt_fast.data.corpus import PackedSequences, ParallelCorpus
from conmt_fast.pipeline.opening import open_run
from conmt_fast.pipeline.run_directory import RunDirectory
from conmt_fast.runtime.errors import UserError
from conmt_fast.text.sentences import split_line

QUICK_OPTIONS = {"method": "nll", "max_steps": 1, "meta_steps": 0, "width": 32}


def read_lines(path):
    return path.read_text().splitlines()


def write_corpus(path_prefix, pairs):
    files = [path_prefix.with_suffix(".de"), path_prefix.with_suffix(".en")]
    for path, side in zip(files, zip(*pairs, strict=True), strict=True):
        path.write_text("\n".join(side))
    return tuple(map(str, files))


def prepare_run(out, **options):
    """Return a run directory with encoded data and no trained model."""
    options = {"out": str(out), "device": "cpu", **QUICK_OPTIONS, **options}
    with open_run(TrainConfig(**options)) as context:
        return context.run


def decode_training_pairs(run):
    tokenizer = factories.open_context(run).tokenizer
    sides = (
        tokenizer.decode(side.tolist()) for side in ParallelCorpus.load(run.data / "train")[:2]
    )
    return list(zip(*sides, strict=True))


def read_held_out_pairs(run):
    return [tuple(line.split("\t")[:2]) for line in read_lines(run.data / "valid.tsv")]


def create_pairs(numbers):
    return [(f"Satz {number}.", f"Sentence {number}.") for number in numbers]


@pytest.fixture(scope="module")
def model(example_run):
    return api.load(example_run[0], precision="fp32")


@pytest.fixture(scope="module")
def vocab_without_bytes(texts, tmp_path_factory):
    path_prefix = tmp_path_factory.mktemp("pieces") / "pieces"
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*read_lines(texts / "train.en"), "Satz Sentence 0123456789."]),
        model_prefix=path_prefix,
        vocab_size=60,
        character_coverage=1.0,
        minloglevel=2,
    )
    return f"{path_prefix}.model"


def test_every_sentence_of_a_line_is_translated(example_run, model):
    sources = read_lines(example_run[0] / "example/valid.de")[:30]
    translations = model.translate(sources)
    paragraphs = [" ".join(sources[start : start + 3]) + " 😀" for start in range(0, 30, 3)]
    expected = [" ".join(translations[start : start + 3]) + " 😀" for start in range(0, 30, 3)]
    assert model.translate(paragraphs) == expected
    (ranked,) = model.n_best(paragraphs[:1], 3)
    assert len({translation.text for translation in ranked}) == 3


@pytest.mark.parametrize("has_data", [True, False])
def test_a_run_without_a_stored_inference_config_splits_lines(
    example_run, model, tmp_path, has_data
):
    run = RunDirectory(tmp_path / "run")
    ignored = ["checkpoints"] if has_data else ["checkpoints", "data"]
    shutil.copytree(example_run[0], run.path, ignore=shutil.ignore_patterns(*ignored))
    metadata = json.loads(run.metadata_file.read_text())
    del metadata["habits"]
    run.metadata_file.write_text(json.dumps(metadata))
    line = " ".join(read_lines(run.example / "valid.de")[:3])
    assert api.load(run.path, precision="fp32").translate([line]) == model.translate([line])


def test_segments_and_length_limits_follow_the_training_data(tmp_path):
    pairs = [(f"Er ist {n} Tage da. Frag mich.", "word " * 60 + str(n)) for n in range(20)]
    run = RunDirectory(tmp_path / "run")
    api.train(train=write_corpus(tmp_path / "a", pairs), out=run.path, **QUICK_OPTIONS)
    translator = factories.open_context(run).load_translator(SearchOptions())
    config = translator.config
    line = "Frag mich. Er ist da. Frag mich. Geh. Komm."
    segments = split_line(
        line, config.language, config.sentence_final_words, config.sentences_per_segment
    )
    assert segments == ["Frag mich. Er ist da.", "Frag mich. Geh.", "Komm."]
    source, target = ParallelCorpus.load(run.data / "train")[:2]
    assert (translator.get_max_lengths(source.lengths) >= target.lengths).all()


def test_an_overlong_sentence_is_split_without_loss(example_run, monkeypatch, capsys):
    context = factories.open_context(RunDirectory(example_run[0]))
    translator = context.load_translator(SearchOptions(beam=1))
    translator.text_config = translator.text_config._replace(max_source_tokens=11)
    searched = []
    search = translator.search_ids

    def record_sources(sources, n_best):
        searched.extend(sources.tolist())
        return search(sources, n_best)

    monkeypatch.setattr(translator, "search_ids", record_sources)
    sentence = ", ".join(text[:-1] for text in read_lines(example_run[0] / "example/valid.de")[:5])
    assert len(list(translator.translate([sentence]))) == 1
    assert max(map(len, searched)) <= 12
    assert " ".join(translator.tokenizer.decode(searched)) == sentence
    assert "exceeds the model's maximum length: line 1" in capsys.readouterr().err


def test_out_of_vocabulary_characters_are_counted(example_run, model, capsys):
    known = read_lines(example_run[0] / "example/valid.de")[0]
    plain, spaced = model.translate([known, known.replace(" ", "\xa0")])
    assert plain == spaced
    assert capsys.readouterr().err == ""
    model.translate([known, "", f"東 {known} 東 {known}", f"京 {known}"])
    message = capsys.readouterr().err
    assert "out of vocabulary (東 (U+6771), 京 (U+4EAC)): line 3, line 4" in message


def test_targets_and_translations_keep_their_spaces(tmp_path):
    target = "Quoi\xa0? ខ្ញុំ\u200bទៅ"
    files = write_corpus(tmp_path / "a", [(f"Was {n}?", target) for n in range(20)])
    options = QUICK_OPTIONS | {"max_steps": 40, "lr": 0.01, "dropout": 0.0}
    model = api.train(train=files, out=tmp_path / "run", **options)
    assert model.translate(["Was ?"]) == [target]


def test_bytes_are_written_only_by_a_model_that_was_trained_on_them(tmp_path):
    first = RunDirectory(tmp_path / "first")
    files = write_corpus(tmp_path / "a", create_pairs(range(20)))
    api.train(train=files, out=first.path, copy_share=0, **QUICK_OPTIONS)
    translator = factories.open_context(first).load_translator(SearchOptions())
    assert not translator.search.allowed_token_mask[list(translator.tokenizer.byte_ids)].any()

    files = write_corpus(tmp_path / "b", [(f"Satz {n}.", "東京") for n in range(20, 40)])
    options = {"method": "nll", "meta_steps": 40, "meta_lr": 0.01, "meta_dropout": 0.0}
    api.train(train=files, init=first.path, out=tmp_path / "second", copy_share=0, **options)
    assert api.load(tmp_path / "second", checkpoint="meta").translate(["Satz ."]) == ["東京"]


def test_a_few_out_of_vocabulary_targets_are_dropped(vocab_without_bytes, tmp_path, capsys):
    pairs = [*create_pairs(range(100)), ("Satz 100.", "Sentence č."), ("Satz ř.", "Sentence 101.")]
    (tmp_path / "more.en").write_text("Sentence 1.\nSentence 2.\nSentence 東.")
    run = prepare_run(
        tmp_path / "run",
        train=write_corpus(tmp_path / "a", pairs),
        valid=write_corpus(tmp_path / "v", create_pairs([200])),
        vocab=vocab_without_bytes,
        monolingual=str(tmp_path / "more.en"),
    )
    assert [target for _, target in decode_training_pairs(run)] == [
        t for _, t in pairs if "č" not in t
    ]
    log = capsys.readouterr().err
    assert "and 1 out of vocabulary: č (U+010D)" in log
    assert "1 sources are out of vocabulary: ř (U+0159)" in log
    assert "monolingual: 2 lines" in log


@pytest.mark.parametrize("side", ["source", "target"])
def test_mostly_out_of_vocabulary_text_raises(vocab_without_bytes, tmp_path, side):
    pairs = [(f"東{n}東", f"Sentence {n}.") for n in range(30)]
    files = write_corpus(tmp_path / "a", pairs if side == "source" else [p[::-1] for p in pairs])
    with pytest.raises(UserError, match=rf"{side}s are out of vocabulary: 東 \(U\+6771\)"):
        prepare_run(tmp_path / "run", train=files, vocab=vocab_without_bytes)


@pytest.mark.parametrize(
    "pairs",
    [
        create_pairs(range(100)) * 10,
        sorted(create_pairs(range(100)) * 50),
        [
            *create_pairs(range(200)),
            *((s.upper()[:-1], "Other.") for s, _ in create_pairs(range(200))),
        ],
        [(f"Satz {n}.", f"Sentence {n // 2}.") for n in range(400)],
    ],
    ids=["repeated", "sorted", "same source", "same target"],
)
def test_held_out_pairs_have_no_duplicate_in_training(pairs, tmp_path):
    (tmp_path / "more.en").write_text("\n".join(target for _, target in pairs))
    files = write_corpus(tmp_path / "a", pairs)
    run = prepare_run(tmp_path / "run", train=files, monolingual=str(tmp_path / "more.en"))
    valid = read_held_out_pairs(run)
    train = decode_training_pairs(run)
    assert len(set(valid)) == len(valid) >= 10
    assert len(train) >= 0.8 * len(pairs)
    seen = {text.lower().rstrip(".") for pair in train for text in pair}
    tokenizer = factories.open_context(run).tokenizer
    monolingual = tokenizer.decode(PackedSequences.load(run.data / "monolingual").tolist())
    for source, target in valid:
        assert source.lower().rstrip(".") not in seen
        assert target.lower().rstrip(".") not in seen
        assert target not in monolingual


def test_held_out_pairs_are_unseen_by_the_runs_of_init(tmp_path, capsys):
    old = write_corpus(tmp_path / "old", create_pairs(range(100)))
    valid = write_corpus(
        tmp_path / "valid",
        [("Satz 0.", "Zero."), ("Satz 1.", "One."), *create_pairs([500, 501, 502])],
    )
    first = str(tmp_path / "first")
    api.train(train=old, valid=valid, out=first, **QUICK_OPTIONS)
    assert "2 of the 5 validation sources occur in the training text" in capsys.readouterr().err

    assert read_held_out_pairs(
        prepare_run(tmp_path / "same", train=old, init=first)
    ) == create_pairs([500, 501, 502])

    new = write_corpus(tmp_path / "new", create_pairs(range(100, 200)))
    second = RunDirectory(tmp_path / "second")
    api.train(train=new, init=first, out=second.path, **QUICK_OPTIONS)
    both = write_corpus(tmp_path / "both", create_pairs(range(200)))
    third = prepare_run(tmp_path / "third", train=both, init=str(second.path))
    assert read_held_out_pairs(third) == read_held_out_pairs(second)

    capsys.readouterr()
    prepare_run(tmp_path / "fourth", train=new, valid=valid, init=first)
    assert "2 of the 5 validation sources" in capsys.readouterr().err
