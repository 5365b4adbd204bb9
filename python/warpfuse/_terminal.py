"""Makes a stranger's text safe to show on a terminal."""

import re

_CONTROL = re.compile(r"(?![\t\n]|\r\n)[\x00-\x1f\x7f-\x9f]")


def escape_controls(text: str) -> str:
    """Spells out the characters that a terminal would obey, as warpfuse-cli does."""
    return _CONTROL.sub(lambda control: f"\\u{ord(control[0]):04x}", text)
