"""Finding and parsing the XML in what nvidia-smi printed."""

from html import escape, unescape
from xml.etree.ElementTree import Element, ParseError, fromstring

from fleet.providers.errors import Cause, ProviderError
from fleet.providers.nvidia_smi.values import executable
from fleet.providers.utils.text import clean

_OPEN, _CLOSE = "<nvidia_smi_log>", "</nvidia_smi_log>"


def parse(text: str, stderr: str = "") -> Element:
    """Only the root element reaches the parser: no login banner, and no DTD that could define an entity."""
    before, opened, rest = text.partition(_OPEN)
    if "<!ENTITY" in before:
        raise ProviderError(Cause.BAD_REPLY, "nvidia-smi's output defines XML entities, which are refused.")
    if not opened:
        said = clean(f"{text.strip()[-300:]} {stderr.strip()[-200:]}", 501) or "nothing"
        raise ProviderError(Cause.BAD_REPLY, f"nvidia-smi gave no report. It said: {said}")
    body, closed, _ = rest.rpartition(_CLOSE)
    if not closed:
        # What follows the last tag may be the driver's complaint, or else part of a command line.
        last = clean(stderr if "<process_name>" in rest else f"{rest.rpartition('>')[2].strip()} {stderr}", 200)
        raise ProviderError(Cause.BAD_REPLY, f"nvidia-smi's report is cut short. {last}".strip())
    try:
        return fromstring(_OPEN + _without_arguments(body) + _CLOSE)
    except (ParseError, ValueError) as error:
        raise ProviderError(Cause.BAD_REPLY, f"nvidia-smi's report is not valid XML: {error}.") from None


def _without_arguments(body: str) -> str:
    """Done before parsing, so that an `&` or a control character in one command line cannot spoil the report."""
    head, *pieces = body.split("<process_name>")
    kept = [head]
    for piece in pieces:
        command_line, closed, rest = piece.rpartition("</process_name>")
        if closed:
            name = executable(unescape(command_line[:4096])).replace("\ufffe", "").replace("\uffff", "")
            kept.append(f"<process_name>{escape(name)}{closed}{rest}")
    return "".join(kept)
