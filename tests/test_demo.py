import re
import subprocess
import sys
from pathlib import Path

import pytest

from examples import demo

ROOT = Path(__file__).parent.parent


def check_demo_on_the_users_lines(tmp_path, *options):
    (text := tmp_path / "my lines.txt").write_text("A line about naïve cafés.\n\nHi\n", encoding="utf-8")
    command = [sys.executable, ROOT / "examples/demo.py", "--text", text, *options]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    errors = [float(error) for error in re.findall(r" (\d\.\de[-+]\d\d)\s", result.stdout)]
    assert len(errors) == 3 and max(errors) < 1e-4
    assert "naïve" in result.stdout and "FallbackWarning" not in result.stderr


def test_demo_on_the_users_lines(tmp_path):
    check_demo_on_the_users_lines(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_text_files_as_editors_save_them(encoding, tmp_path):
    (path := tmp_path / "lines").write_bytes("één \r\n\r\ntwee".encode(encoding))
    assert demo.read_lines(path) == ["één", "twee"]


@pytest.mark.parametrize(
    ("content", "message"), [(None, "Cannot read"), (b" \n", "no text"), (b"\xe9\xe9n", "Save it as")]
)
def test_bad_text_files(content, message, tmp_path):
    if content:
        (tmp_path / "lines").write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        demo.read_lines(tmp_path / "lines")
