"""Logs with a row for each step and named columns. Only reading or writing one imports PyArrow."""

from pathlib import Path

SUFFIXES = (".csv", ".csv.gz", ".tsv", ".tsv.gz", ".parquet")
DATA_FRAME = "DataFrame"  # stands for the path, in a job that was given one


def is_table(name: str | Path) -> bool:
    return str(name) == DATA_FRAME or str(name).lower().endswith(SUFFIXES)


def is_data_frame(value: object) -> bool:
    return any(cls.__name__ == DATA_FRAME and cls.__module__.startswith("pandas") for cls in type(value).__mro__)
