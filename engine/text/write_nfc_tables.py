"""Writes the tables that nfc_tables.h declares, from Python's Unicode database."""

import sys
import unicodedata
from pathlib import Path

# Hangul composes by arithmetic, so its syllables need no rows.
HANGUL_SYLLABLES = range(0xAC00, 0xD7A4)
HANGUL_VOWELS_AND_FINALS = [*range(0x1161, 0x1176), *range(0x11A8, 0x11C3)]


def nfc(text: str) -> str:
    return unicodedata.normalize("NFC", text)


def nfd(text: str) -> str:
    return unicodedata.normalize("NFD", text)


def find_compositions(decomposable: list[str]) -> list[tuple[str, str, str]]:
    compositions = []
    for composite in decomposable:
        parts = [chr(int(part, 16)) for part in unicodedata.decomposition(composite).split()]
        if len(parts) == 2 and nfc(composite) == composite:
            compositions.append((parts[0], parts[1], composite))
    return sorted(compositions)


def literal(text: str) -> str:
    return "".join(f"\\x{ord(character):X}" for character in text)


def character_row(character: str, seconds: set[str]) -> str:
    first = nfd(character)[0]
    joins_previous = unicodedata.combining(first) != 0 or first in seconds
    return (
        f"{{U'{literal(character)}', {unicodedata.combining(character)}, "
        f'{str(joins_previous).lower()}, U"{literal(nfd(character))}"}}'
    )


def table(row_type: str, name: str, rows: list[str]) -> str:
    body = "".join(f"    {row},\n" for row in rows)
    return (
        f"std::span<const {row_type}> {name}() {{\n"
        f"  static constexpr {row_type} kRows[] = {{\n{body}  }};\n"
        "  return kRows;\n}\n"
    )


def main(output: Path) -> None:
    characters = [chr(code) for code in range(sys.maxunicode + 1) if code not in HANGUL_SYLLABLES]
    decomposable = [character for character in characters if nfd(character) != character]
    compositions = find_compositions(decomposable)
    seconds = {second for _, second, _ in compositions} | set(map(chr, HANGUL_VOWELS_AND_FINALS))
    listed = sorted({*decomposable, *seconds, *filter(unicodedata.combining, characters)})

    character_rows = [character_row(character, seconds) for character in listed]
    composition_rows = [
        "{" + ", ".join(f"U'{literal(part)}'" for part in row) + "}" for row in compositions
    ]
    output.write_text(
        f"// Written by {Path(__file__).name} from Unicode {unicodedata.unidata_version}.\n"
        '#include "text/nfc_tables.h"\n\nnamespace warpfuse {\n'
        + table("NfcCharacter", "nfc_characters", character_rows)
        + table("NfcComposition", "nfc_compositions", composition_rows)
        + "}  // namespace warpfuse\n",
        encoding="utf-8",
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
