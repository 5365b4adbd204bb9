"""The examples on the pages of warpfuse.ops and warpfuse.torch, which assert their own results."""

import re
from pathlib import Path

import pytest


@pytest.mark.parametrize("page", ["ops.md", "torch.md"])
def test_the_examples_run(page):
    text = (Path(__file__).parents[2] / "docs" / page).read_text()
    examples = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    assert examples
    exec("\n".join(examples), {})
