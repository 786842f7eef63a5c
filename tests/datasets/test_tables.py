import gzip
import io
import uuid
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces

from parmod.datasets.dataset import Dataset
from parmod.datasets.sources import open_source
from parmod.datasets.tables import table as table_module
from parmod.runtime.config.job_config import JobConfig
from parmod.runtime.config.offline import spec_of_data
from parmod.utils.errors import UsageError
from parmod.utils.spaces import Spec
from tests.support.datasets import assert_equal
from tests.support.envs import AnySpaces

CLEAN = """\
shop,day,stock,weather,order,profit,chance,closed,note
2,0,1200.5,sun,wait,-1.25,0.5,0,
2,1,7,rain,buy,1500,0.25,0,"a, b"
2,2,8,sun,buy,3,0.125,1,
10,0,9,snow,wait,4,1,0,
10,1,10,sun,buy,5,0.5,1,
"""
COLUMNS = {"obs": "stock,weather", "action": "order", "reward": "profit", "episode": "shop", "order": "day"}
COLUMNS |= {"probability": "chance", "terminated": "closed"}
FRAME = pd.read_csv(io.StringIO(CLEAN))


def read(data, env=None, name="log.csv", **changes):
    """Its steps with their probabilities, its digest and its schema. `data` is a file's content, or a DataFrame."""
    if isinstance(data, pd.DataFrame):
        source = open_source("DataFrame", COLUMNS | changes, (), data)
    else:
        Path(name).write_bytes(data if isinstance(data, bytes) else data.encode())
        source = open_source(name, COLUMNS | changes)
    spec = Spec.from_env(AnySpaces(*env)) if env else spec_of_data(source, JobConfig())
    dataset = Dataset(source, spec)
    steps = dataset.take(np.arange(dataset.count)) | {"probability": dataset.probabilities}
    dataset.close()
    return steps, dataset.digest, spec._table


def test_the_steps_of_a_clean_table():
    steps, _, schema = read(CLEAN)
    assert schema.obs == {"stock": None, "weather": ["rain", "snow", "sun"]} and schema.choices == [("buy",), ("wait",)]
    expected = {
        "obs": {"categories": [[2], [0], [2], [1], [2]], "numbers": [[1200.5], [7], [8], [9], [10]]},
        "next_obs": {"categories": [[0], [2], [2], [2], [2]], "numbers": [[7], [8], [8], [10], [10]]},
        "action": [1, 0, 0, 1, 0],
        "reward": [-1.25, 1500, 3, 4, 5],
        "terminated": [0, 0, 1, 0, 1],
        "truncated": [0] * 5,
        "probability": [0.5, 0.25, 0.125, 1, 0.5],
    }
    as_arrays = {
        key: {k: np.array(v) for k, v in one.items()} if "obs" in key else np.array(one)
        for key, one in expected.items()
    }
    assert_equal(steps, as_arrays)


def german(**options):
    return FRAME.to_csv(index=False, decimal=",", **{"sep": ";"} | options)


ALIKE = {
    "semicolons and decimal commas": german(),
    "decimal commas in quotes": german(sep=","),
    "tabs": FRAME.to_csv(index=False, sep="\t"),
    "a byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "a title": 'Orders, "all" shops\n\n"Made on\nMonday",,\n' + CLEAN,
    "Excel's hint": "sep=;\n" + german(),
    "empty rows": CLEAN.replace("\n10,0", "\n\n,,,,,,,,\n  \n10,0") + "\n\n",
    "spaces": CLEAN.replace(",s", ", s").replace(",0,", " , 0 ,"),
    "thousands": CLEAN.replace("1200.5", '"1,200.5"').replace("1500", '"1,500"'),
    "thousands with points": german().replace("1200,5", "1.200,5").replace("1500,0", "1.500"),
    "thousands beside decimal commas": german(sep=",").replace('"1500,0"', "1.500").replace('"3,0"', "3"),
    "money and percent": CLEAN.replace("-1.25", "($1.25)").replace("1500", "1 500 €").replace("0.125", "12.5%"),
    "words for flags": FRAME.assign(closed=FRAME["closed"].map({0: "FALSE", 1: "yes"})).to_csv(),
    "times": FRAME.assign(
        day=FRAME["day"].map(["2026-01-31", "2026-01-31 09:30", "2026-01-31T10:00Z"].__getitem__)
    ).to_csv(),
    "dates with points": FRAME.assign(day=FRAME["day"].map({0: "31.12.2025", 1: "5.1.2026", 2: "01.02.2026"})).to_csv(),
    "nanoseconds": FRAME.assign(day=FRAME["day"] + 2**60).to_csv(),
    "capitals": FRAME.rename(columns=str.upper).to_csv(),
    "shuffled": FRAME.iloc[[4, 2, 0, 3, 1], ::-1].to_csv(),
    "a DataFrame": FRAME.iloc[::-1],
    "pandas' types": FRAME.astype({"weather": "category", "closed": bool, "shop": float, "stock": "Float32"}).assign(
        day=pd.to_datetime(FRAME["day"], unit="D")
    ),
}


@pytest.mark.parametrize("name", ALIKE)
def test_a_table_as_people_save_it_reads_like_a_clean_one(name):
    (steps, *facts), (clean, *clean_facts) = read(ALIKE[name]), read(CLEAN)
    assert_equal(steps, clean)
    assert facts == clean_facts


def test_parquet_gzip_and_small_blocks_change_nothing(monkeypatch):
    digest = read(CLEAN)[1]
    assert (
        read(FRAME.to_parquet(), name="log.parquet")[1]
        == read(gzip.compress(CLEAN.encode()), name="a.CSV.GZ")[1]
        == digest
    )
    monkeypatch.setattr(table_module, "_BLOCK_CELLS", 16)
    assert read(CLEAN)[1] == digest != read(CLEAN.replace("snow", "sleet"))[1]


def with_cell(column, row, value):
    frame = FRAME.astype(object)
    frame.loc[row, column] = value
    return frame.to_csv(index=False)


@pytest.mark.parametrize(
    ("data", "changes", "message"),
    [
        (with_cell("weather", 1, ""), {}, "row 3: the column weather is empty"),
        (
            "Title\n\n" + with_cell("stock", 4, "").replace("\n10,0", "\n \n\n10,0"),
            {},
            "row 10: the column stock is empty",
        ),
        (
            FRAME.assign(stock=[1, 2, None, 4, 5]).set_index(FRAME.index + 7),
            {},
            r"row 2 \(index 9\): the column stock is",
        ),
        (
            with_cell("day", 2, 0),
            {},
            "row 4: the column day repeats the step '0' of the episode '2', which is also in row 2",
        ),
        (with_cell("chance", 3, 0), {}, "row 5: the column chance has '0', but the action was taken"),
        (with_cell("chance", 3, 25), {}, "row 5: the column chance has '25', which is no probability"),
        (
            with_cell("stock", 2, "1O"),
            {},
            "row 4: the column stock has '1O', which is no number. If the column holds cat",
        ),
        (with_cell("stock", 2, "NaN"), {}, "row 4: the column stock has 'NaN', which is no number"),
        (with_cell("stock", 2, "0,5"), {}, "the column stock has .*, which is no number"),
        (with_cell("profit", 2, "1e39"), {}, "row 4: the column profit has '1e39', which is no finite float32"),
        (with_cell("weather", 2, "Sun"), {}, "row 4: the column weather has 'Sun', which other rows spell a little"),
        (with_cell("weather", 2, "sun."), {}, "row 4: the column weather has 'sun.', which other rows spell"),
        (with_cell("closed", 0, 1), {}, "row 2: the column closed is true, but its episode goes on in row 3"),
        (with_cell("closed", 0, 2), {}, "row 2: the column closed has '2', which is neither true nor false"),
        (
            FRAME.assign(day="01/02/2026").to_csv(),
            {},
            "row 2: the column day has '01/02/2026', which is neither a number",
        ),
        (
            FRAME.assign(stock="1.200", profit=1, chance=1).to_csv(sep=";"),
            {},
            "row 2: .*'1.200', which may have a decimal",
        ),
        (CLEAN.replace("-1.25", "-1,25"), {}, "row 2: it has 10 cells, and the header has 9"),
        (CLEAN.replace('b"', "b"), {}, "row 3: a quote is never closed"),
        (CLEAN.replace('b"', "b").strip(), {}, "row 3: a quote is never closed"),
        (CLEAN.replace("note", "stock"), {}, "has 2 columns that are called stock"),
        (CLEAN.replace("sun", "sûn").encode("cp1252"), {}, "not in UTF-8"),
        (CLEAN.encode("utf-16"), {}, "not in UTF-8"),
        (CLEAN.partition("\n")[0], {}, "has no steps"),
        ("", {}, "is empty"),
        (FRAME.assign(stock=[[1, 2]] * 5), {}, "the column stock holds lists"),
        (FRAME.assign(stock=pd.Timestamp(0)), {}, "the column stock holds timestamp"),
        (FRAME.assign(closed=0, profit=[0, 0, 1, 0, 1]), {}, "100% of the reward in The DataFrame is in the last rows"),
        (CLEAN, {"reward": "profits"}, "columns.reward: 'profits'. Did you mean 'profit'"),
        (german(), {"reward": None}, "Say which columns .* It has shop, day, stock"),
        (CLEAN, {"obs": "price*"}, "Unknown column for columns.obs: 'price"),
        (CLEAN, {"obs": "stock,profit"}, "profit is both columns.reward and in columns.obs"),
        (CLEAN, {"episode": None}, "columns.order needs columns.episode"),
        (CLEAN, {"categories": "note"}, "columns.categories"),
        (CLEAN, {"rewards": "profit"}, "Did you mean 'columns.reward'"),
    ],
)
def test_a_bad_table_is_refused_with_its_row_and_column(data, changes, message):
    with pytest.raises(UsageError, match=message):
        read(data, **changes)


def test_patterns_leave_out_the_columns_that_have_another_role():
    assert list(read(FRAME.drop(columns="note"), obs="*")[2].obs) == ["stock", "weather"]
    assert list(read(FRAME.rename(columns={"stock": "x[0]"}), obs="day, x[0]")[2].obs) == ["day", "x[0]"]


@pytest.mark.parametrize(
    ("cells", "categories"),
    [
        (["01234", "7", "7", "7", "7"], ["01234", "7"]),
        (["1.1", "1.10", "1.1", "2", "2"], ["1.1", "1.10", "2"]),
        (np.float32([0.1, 0.2, 0.1, 0.1, 0.1]), [0.1, 0.2]),
        (pd.cut([1, 2, 3, 4, 5], [0, 2, 5]), ["(0, 2]", "(2, 5]"]),
        (pd.arrays.SparseArray([0, 0, 3, 0, 0]), [0, 3]),
        ([2**70, 1, 1, 1, 1], ["1", str(2**70)]),
    ],
)
def test_categories_stay_what_they_were(cells, categories):
    frame = FRAME.assign(weather=cells, shop=[uuid.UUID(int=255 + shop) for shop in FRAME["shop"]])
    steps, _, schema = read(frame, categories="weather")
    assert schema.obs["weather"] == categories
    assert_equal(schema.encoded_obs(frame.rename(columns=" {}".format)), steps["obs"])


def test_a_very_wide_table():
    wide = FRAME.join(pd.DataFrame(np.full((5, 8_000), 1 / 3)).add_prefix("x"))
    assert read(wide.to_csv(sep="\t"))[1] == read(CLEAN)[1]


def test_how_episodes_end(caplog):
    assert read(CLEAN, terminated=None)[0]["terminated"].tolist() == [0, 0, 1, 0, 1]
    cut = read(with_cell("closed", 2, 0))[0]  # its last row only supplies the next observation
    assert (cut["reward"].tolist(), cut["truncated"].tolist()) == ([-1.25, 1500, 4, 5], [0, 1, 0, 0])
    assert cut["next_obs"]["numbers"][1] == 8 and cut["probability"].tolist() == [0.5, 0.25, 1, 0.5]
    interleaved = read(FRAME.iloc[[3, 0, 1, 4, 2]], order=None)[0]
    assert interleaved["reward"].tolist() == FRAME["profit"].tolist() and not caplog.text
    assert read(FRAME, episode=None, order=None, terminated=None)[0]["terminated"].all()
    with pytest.raises(UsageError, match=r"Set columns\.episode=episode_id"):
        read(FRAME.rename(columns={"shop": "episode_id"}), episode=None, order=None, terminated=None)


def test_actions_are_choices_or_a_box_by_their_values():
    def action_of(values, **changes):
        frame = pd.DataFrame({"x": 1.5, "r": 0.0} | values)
        roles = dict.fromkeys(COLUMNS) | {"obs": "x", "action": list(values), "reward": "r"}
        steps, _, schema = read(frame, **roles | changes)
        return schema.action, steps["action"].tolist()[:3]

    assert action_of({"a": [80.0, 0.0, 40.0]}) == ({"a": [0, 40, 80]}, [2, 0, 1])
    assert action_of({"a": [9.99, 4.5] * 20}) == ({"a": [4.5, 9.99]}, [1, 0, 1])
    assert action_of({"a": [0.5, 2, 1]}) == ({"a": None}, [[0.5], [2], [1]])
    assert action_of({"a": [0.5, 2, 1]}, categories="a") == ({"a": [0.5, 1, 2]}, [0, 2, 1])
    assert action_of({"a": ["y", "x", "y"], "b": [1, 2, 3]}) == ({"a": ["x", "y", "y"], "b": [2, 1, 3]}, [1, 0, 2])
    with pytest.raises(UsageError, match="probability is for discrete actions"):
        action_of({"a": [0.5, 2, 1]}, probability="r")


def test_columns_go_into_an_envs_spaces():
    frame = FRAME.assign(pipe_1=[1, 2, 3, 4, 5], pipe_0=0.5, order=[3, 4, 4, 3, 5])
    by_name = spaces.Dict(pipe=spaces.Box(0, 9, (2,)), day=spaces.Discrete(3)), spaces.Discrete(3, start=3)
    steps = read(frame, by_name, obs="day,pipe*")[0]
    assert steps["obs"]["pipe"][1].tolist() == [0.5, 2] and steps["obs"]["day"].tolist() == [0, 1, 2, 0, 1]
    assert steps["action"].tolist() == [0, 1, 1, 0, 2]
    in_order = spaces.Box(0, 9, (2,)), spaces.Discrete(6)
    assert read(frame, in_order, obs="pipe*")[0]["obs"][1].tolist() == [2, 0.5]
    for env, obs, message in [
        (by_name, "day,pipe_0", "1 columns for the 2 entries of the env's pipe"),
        (by_name, "day,pipe*,stock", "no place for the column stock. Its entries are pipe_0, pipe_1, day"),
        (in_order, "stock", "has 1 columns, and the env's obs 2"),
        ((in_order[0], spaces.Discrete(5)), "pipe*", r"row 4 \(index 4\): the column order has 5.0, which is outside"),
    ]:
        with pytest.raises(UsageError, match=message):
            read(frame, env, obs=obs)
