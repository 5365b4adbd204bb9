"""How a reply names a token."""


def spelling_of(token: bytes) -> str:
    r"""Its text, or OpenAI's `bytes:\xe2\x80` if it is not whole characters."""
    try:
        return token.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token)
