"""Running `rillet check-plugin`, and breaking a plugin for it."""

import re
import subprocess


def check(prefix, plugin, *flags):
    result = subprocess.run(
        [prefix / "bin/rillet", "check-plugin", plugin, "--device=cpu", *flags], capture_output=True, text=True
    )
    return result.returncode, result.stdout + result.stderr


def failures(report):
    return re.findall(r"^FAILED +\w+: (.*?):", report, re.MULTILINE)


def replace(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))
