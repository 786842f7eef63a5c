"""Tells keys, tokens and passwords from other settings, so that none is written down or shown."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from urllib.parse import unquote

HIDDEN = "<secret>"
_SHORTEST_SCRUBBED = 4  # a shorter one would garble every message

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_PASSWORD = re.compile(r"pass(word|wd|phrase|code)s?$|(^|_)(pwd|pass|pw)$")
_CREDENTIAL = re.compile(
    r"(^|_)(credentials?|creds|auth|authorization|bearer|cookies?|jwt|signature|sig)$|secrets?$|tokens?$"
    r"|(api|access|account|secret|private|license|licence|auth|app|client|master|subscription|shared)_?keys?$"
)
# In RL and NLP, a key or a token is often a name: obs_key="pixels", pad_token="<pad>".
_NAMES_DATA = re.compile(
    r"(^|_)(obs|observation|action|reward|goal|state|image|pixels?|camera|info|mask|sort|index|pad|eos|bos|unk|sep|"
    r"cls|start|stop|end|special|player|agent)_(key|token)s?$"
)
_PLAIN_WORDS = re.compile(r"(([a-z]{1,15}|[A-Z][a-z]{0,15}|\d{1,3})([_./ -]|$)){0,4}")

# Up to the last @, since a password may hold a raw /, ? or @. A lone name before it is a token on the web.
_IN_URL = re.compile(r"(?<=://)[^:/@\s]*:(?!\d+/)(?P<secret>\S*)@|(?:(?<=http://)|(?<=https://))(?P<token>[^:/@\s]+)@")
_ASSIGNED = re.compile(r"""(?<![\w-])(?P<name>[\w-]{1,80})["']?\s?[=:]\s?["']?(?P<secret>[^&;\s"',}/?][^&;\s"',}]*)?""")
_ISSUED = re.compile(
    r"(?<![\w-])(?P<secret>(sk|pk|rk|hf|gh[pousr]|github_pat|glpat|xox[a-z])[-_](?=[\w-]{0,200}[\dA-Z])[\w-]{16,}"
    r"|AIza[\w-]{30,}|eyJ[\w-]{8,}\.[\w.-]{16,}|(?<=Bearer )\S+|-----BEGIN [A-Z ]*PRIVATE KEY-----(?s:.*))"
)

_known: set[str] = set()


def is_secret(name: str, value: Any) -> bool:
    """Whether the whole of `value` is one, going by the name that it is given under."""
    words = "_".join(_WORD.findall(name.rpartition(".")[2])).lower()
    is_text = isinstance(value, (str, bytes)) and len(value) > 0
    if not (is_text or type(value) in (int, float)) or _NAMES_DATA.search(words):
        return False
    if _PASSWORD.search(words) and (is_text or not words.endswith("_pass")):
        return True
    if _CREDENTIAL.search(words):
        return is_text or words.endswith("key")  # max_tokens=64 is a count
    return isinstance(value, str) and words.rpartition("_")[2] == "key" and not _PLAIN_WORDS.fullmatch(value)


def _spans(text: str) -> list[tuple[int, int]]:
    """Where a URL, a connection string or a header holds secrets."""
    spans = [match.span(match.lastgroup or 0) for match in _IN_URL.finditer(text)] if "@" in text else []
    spans += [match.span("secret") for match in _ISSUED.finditer(text)]
    position = 0
    while match := _ASSIGNED.search(text, position):
        is_hit = is_secret(match["name"], match["secret"]) and match["secret"] not in ("Bearer", "Basic")
        spans += [match.span("secret")] if is_hit else []
        position = match.end() if is_hit else match.end("name")
    return sorted(span for span in spans if span[0] < span[1])


def _replaced(value: Any, name: str, replace: Callable[[Any], str]) -> Any:
    if isinstance(value, Mapping):
        if value.keys() == {"__dict__"}:  # a stored table whose keys are not all text
            return {"__dict__": _replaced(value["__dict__"], "", replace)}
        inherits = is_secret(name, "text")  # as all in credentials={...} does
        return {
            key: _replaced(item, name if inherits or key == "__tuple__" else str(key), replace)
            for key, item in value.items()
        }
    if type(value) in (list, tuple):  # a value may follow its name, as in ["--api-key", key] or a header's pair
        names = [
            before if isinstance(before, str) and (before[:1] == "-" or len(value) == 2) else "" for before in value
        ]
        return type(value)(
            _replaced(item, before if is_secret(before, item) else name, replace)
            for before, item in zip(["", *names], value, strict=False)
        )
    if is_secret(name, value):
        return replace(value)
    if not (isinstance(value, str) and (spans := _spans(value))):
        return value
    pieces, end = [], 0
    for start, stop in spans:
        pieces += [value[end:start], replace(value[start:stop])] if start >= end else []
        end = max(end, stop)
    return "".join([*pieces, value[end:]])


def hidden(value: Any, name: str = "") -> Any:
    """Any nest of settings, or a text, with HIDDEN in the place of each secret."""
    return _replaced(value, name, lambda _: HIDDEN)


def note(value: Any, name: str = "") -> None:
    """Remember the secrets in a nest of settings, so that `scrubbed` finds them under any name."""

    def remember(secret: Any) -> str:
        text = secret.decode(errors="replace") if isinstance(secret, bytes) else str(secret)
        forms = text, unquote(text), repr(text)[1:-1], text.removeprefix("Bearer ")
        _known.update(form for form in forms if len(form) >= _SHORTEST_SCRUBBED and form != HIDDEN)
        return HIDDEN

    _replaced(value, name, remember)


def scrubbed(text: str) -> str:
    """A message or a traceback, without the secrets that this process has noted."""
    for secret in sorted(_known, key=len, reverse=True):
        text = text.replace(secret, HIDDEN)
    return text


def lacking(value: Any, path: str = "") -> Iterator[str]:
    """The dotted paths in a nest of settings whose values were hidden."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from lacking(item, f"{path}.{key}".lstrip("."))
    elif HIDDEN in str(value):
        yield path
