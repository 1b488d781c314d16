import pytest

from conmt_fast.config.options import TrainConfig
from conmt_fast.config.parsing import format_toml, parse_flags, read_toml
from conmt_fast.runtime.errors import UserError


def test_flags_override_the_file(tmp_path):
    path = tmp_path / "c.toml"
    path.write_text(
        '\ufeffmax-steps = 7\r\nlr = 1\r\nmethod = "nll"\r\ntrain = "a.tsv"', newline=""
    )
    expected = TrainConfig(max_steps=9, lr=1.0, method="nll", train=("a.tsv",))
    assert parse_flags(TrainConfig, {"max_steps": 9}, **read_toml(path)) == expected


def test_options_round_trip_through_toml(tmp_path):
    config = TrainConfig(train=('a "b"\\ü.de', "😀.en"), dropout=0.0, lr=1e-7, example=True)
    (tmp_path / "c.toml").write_text(format_toml(config))
    assert parse_flags(TrainConfig, {}, **read_toml(tmp_path / "c.toml")) == config


@pytest.mark.parametrize(
    "text, message",
    [
        ("max_step = 3", "unknown key 'max_step'; did you mean max_steps"),
        ("[model]\narch = 'tiny'", r"\[model\]"),
        ("arch = tiny", "line 1"),
        ("arch = 'huge'", "one of tiny, base, big"),
        ("seed = '3'", "an integer"),
        ("seed = true", "an integer"),
        ("dropout = 1.0", "below 1"),
        ("dropout = -0.1", "at least 0"),
        ("lr = nan", "at least 0"),
        ("train = ['a', 3]", "a list of file names"),
        ('out = "a\\u0000"', "no NUL"),
        ("lr = 1e39", r"below 1e\+38"),
        ("vocab_size = 3000000000", "at most 1000000"),
        (f"max_steps = {2**63}", "below"),
        pytest.param("train = " + "[" * 5000 + "]" * 5000, "nested too deeply", id="deep"),
        pytest.param("seed = " + "9" * 5000, "digits", id="long"),
        ("max_steps = 1\nmax-steps = 2", "set twice"),
    ],
)
def test_an_invalid_option_raises_with_its_name(tmp_path, text, message):
    (tmp_path / "c.toml").write_text(text)
    with pytest.raises(UserError, match=f"c.toml.*{message}"):
        parse_flags(TrainConfig, {}, **read_toml(tmp_path / "c.toml"))
