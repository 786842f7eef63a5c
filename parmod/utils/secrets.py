"""Tells keys, tokens and passwords from other settings, so that none is written down or shown."""

import functools
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from urllib.parse import quote, quote_plus, unquote

HIDDEN = "<secret>"
_SHORTEST_SCRUBBED = 4  # a shorter one would garble every message

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
# These match a name's words, in lower case and joined by _.
_PASSWORD = re.compile(
    r"pass(word|wd|phrase|code)s?$|(api|access|account|secret|private|license|licence|auth|app|client|master|"
    r"subscription|shared)_?keys?$"
)
_CREDENTIAL = re.compile(r"(^|_)(credentials?|creds|auth|authorization|secrets)$")
_SECRET_TEXT = re.compile(
    r"(^|_)(password|passwd|secret|api_?key)(_|$)|secret$|(^|_)(bearer|jwt|pwd)$|"
    r"(access|api|auth|bearer|bot|hf|hub|id|refresh|sas|session)_?token$"
)
_ABOUT_A_SECRET = re.compile(r"_(file|path|dir|env|var|name|id|type|mode|word|goal|code|door|room)$")
# These are also words of RL and NLP, as in obs_key="pixels", pad_token="<pad>" or rewards={"pass": -1}.
_SHORTEST_UNDER = {"token": 6, "pass": 4, "pw": 4, "cookie": 12, "sig": 12, "signature": 12, "tokens": 20, "keys": 20}
_NAMES_DATA = re.compile(
    r"(^|_)(obs|observation|action|reward|goal|state|image|pixels?|camera|info|mask|sort|index|pad|eos|bos|unk|sep|"
    r"cls|start|stop|end|special|player)_(key|token)s?$|(high|low|band|forward|backward|first|second)_pass$"
)
_SEGMENT = re.compile(r"[A-Z]{1,5}|[A-Za-z][a-z]{0,14}(?:[A-Z][a-z]{2,14}){0,3}|\d{1,4}")
_NUMBERED_SEGMENT = re.compile(r"[a-z]{1,15}\d{1,2}|\d{1,2}[a-z]{1,3}")

# Lengths are bounded, so that a long text takes linear time. A password may hold a raw /, ? or @.
_IN_URL = re.compile(
    r"://[^:/@\s]{0,200}:(?!\d+/)(\S{0,500})@|(?:https?|rediss?)://([^:/@\s]{1,500})@|\w:(\S{1,200})@tcp\("
)
_NAME = re.compile(
    r"""(?<![\w-])(?:([\w-]{1,80})["']?\s?[=:]\s?|(--[\w-]{1,80})\s+)["']?(?:(?:Bearer|Basic|Token)\s)?"""
)
_VALUE = re.compile(r"""(?!//)[^&;\s"'}]+""")
_ISSUED = re.compile(
    r"(?<![\w-])((?:sk|pk|rk|hf|gh[pousr]|github_pat|glpat|xox[a-z])[-_][\w-]{0,40}?[A-Za-z\d]{16}[\w-]*"
    r"|AIza[\w-]{30,}|eyJ[\w-]{8,}\.[\w.-]{16,}|(?<=Bearer )\S+|-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----(?s:.*))"
)

_known: set[str] = set()


def _words(name: str) -> str:
    return "_".join(_WORD.findall(name.rpartition(".")[2])).lower()


@functools.lru_cache(1024)
def _kind(name: str) -> str:
    """What the name alone says: "password", "text", a word that may mean a secret, or nothing."""
    words = _words(name)
    if _PASSWORD.search(words):
        return "password"
    if _CREDENTIAL.search(words) or (_SECRET_TEXT.search(words) and not _ABOUT_A_SECRET.search(words)):
        return "text"
    last = words.rpartition("_")[2]
    return last if last in ("key", *_SHORTEST_UNDER) and not _NAMES_DATA.search(words) else ""


def _is_plain_name(text: str) -> bool:
    segments = re.split(r"[_./ -]", text)
    return len(text) <= 40 and all(
        _SEGMENT.fullmatch(segment) or (len(segments) > 1 and _NUMBERED_SEGMENT.fullmatch(segment))
        for segment in segments
    )


def is_secret(name: str, value: Any) -> bool:
    """Whether the whole of `value` is one, going by the name that it is given under."""
    kind = _kind(name)
    if not isinstance(value, (str, bytes)):
        return kind == "password" and type(value) in (int, float)  # a flag's digits become a number
    if not (kind and value) or kind in ("password", "text"):
        return bool(kind and value)
    if kind == "key":
        return isinstance(value, str) and not _is_plain_name(value)
    return len(value) >= _SHORTEST_UNDER[kind] and value not in ("last", "mean")  # as in log_info.no_pass=mean


def _spans(text: str) -> list[tuple[int, int]]:
    """Where a URL, a connection string, a header or a command holds secrets."""
    spans = [match.span(match.lastindex or 0) for match in _IN_URL.finditer(text)] if "@" in text else []
    spans += [match.span(1) for match in _ISSUED.finditer(text)]
    position = 0
    while named := _NAME.search(text, position):
        name, position = named[1] or named[2], named.end()
        if _kind(name) and (value := _VALUE.match(text, position)):
            spans += [value.span()] if is_secret(name, value[0]) else []
            position = value.end()
    return sorted(span for span in spans if span[0] < span[1])


def _replaced(value: Any, name: str, replace: Callable[[Any], str]) -> Any:
    if isinstance(value, Mapping):
        if value.keys() == {"__dict__"}:  # a stored table whose keys are not all text
            return {"__dict__": [[key, _replaced(item, str(key), replace)] for key, item in value["__dict__"]]}
        inherits = _CREDENTIAL.search(_words(name)) or _kind(name) == "password"  # as all in credentials={...} does
        return {
            key: _replaced(item, name if inherits or key == "__tuple__" else str(key), replace)
            for key, item in value.items()
        }
    if isinstance(value, (list, tuple)):
        return (list if isinstance(value, list) else tuple)(
            _replaced(item, str(before) if _names_the_next(before) else name, replace)
            for before, item in zip([None, *value], value, strict=False)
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


def _names_the_next(item: Any) -> bool:
    """As a flag does in a command, or a header's name in its pair."""
    return isinstance(item, str) and bool(re.fullmatch(r"(--|X-)[\w-]+|Authorization|Cookie", item) and _kind(item))


def hidden(value: Any, name: str = "") -> Any:
    """Any nest of settings, or a text, with HIDDEN in the place of each secret."""
    return _replaced(value, name, lambda _: HIDDEN)


def found(value: Any, name: str = "") -> list[str]:
    """The secrets in a nest of settings, but for those that are too short to be told from other text."""
    texts = []

    def collect(secret: Any) -> str:
        texts.append(secret.decode(errors="replace") if isinstance(secret, bytes) else str(secret))
        return HIDDEN

    _replaced(value, name, collect)
    return [text for text in texts if len(text) >= _SHORTEST_SCRUBBED and text != HIDDEN]


def note(value: Any, name: str = "") -> None:
    """Remember the secrets in a nest of settings, so that `scrubbed` finds them under any name."""
    for text in found(value, name):
        in_urls = (encode(text, errors="replace") for encode in (unquote, quote, quote_plus))
        forms = text, *in_urls, repr(text)[1:-1], re.sub(r"^(Bearer|Basic|Token) ", "", text)
        _known.update(form for form in forms if len(form) >= _SHORTEST_SCRUBBED)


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
