"""Settings files that have been through a YAML library, which reads some words as booleans."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import pytest
import yaml

import parmod as pm
from parmod.runtime.config.settings_files import read_settings
from parmod.utils.settings import build


@dataclass(frozen=True)
class Config:
    hindsight: Literal["off", "future"] = "future"
    memory: Literal["none", "gru"] = "gru"
    answer: Literal["yes", "no", "maybe"] = "maybe"
    torn: Literal["off", "none", "all"] = "all"
    prefill: str | None = "data"
    country: str = ""
    hidden: tuple[int, ...] = ()


def read(text):
    Path("a.yaml").write_text(text)
    return build(Config, read_settings(Path("a.yaml")))


def test_a_file_means_the_same_after_loading_and_dumping():
    text = "hindsight: off\nmemory: off\nanswer: yes\nprefill: off\n"
    dumped = yaml.dump(yaml.safe_load(text) | {"hidden": (3, 4)})
    assert "hindsight: false" in dumped and "python/tuple" in dumped
    assert read(dumped) == read(text + "hidden: [3, 4]") == Config("off", "none", "yes", "all", None, "", (3, 4))


def test_text_stays_text():
    assert read("country: no\nprefill: 'off'") == Config(country="no", prefill="off")


@pytest.mark.parametrize("text", ["hindsight: true", "torn: false"])
def test_a_boolean_that_names_no_one_choice_is_refused(text):
    with pytest.raises(pm.UsageError, match="Unknown value for"):
        read(text)


def test_a_no_break_space_is_named_as_a_cause():
    with pytest.raises(pm.UsageError, match=r"line 2: .* no-break spaces"):
        read("memory:\xa0gru\nhindsight: off\n")
