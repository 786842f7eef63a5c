import json
from pathlib import Path


def mark_as_lenient(folder):
    """As a job is stored that began when what does not act only brought a warning."""
    path = Path(folder, "job.json")
    record = json.loads(path.read_text())
    del record["settings"]["strict"]
    path.write_text(json.dumps(record))
