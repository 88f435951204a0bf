import re
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("sanitizers", ["address,undefined", "thread"])
def test_the_passes_under_sanitizers(sanitizers):
    build = ROOT / "build" / sanitizers.replace(",", "-")
    subprocess.run(
        ["cmake", f"-S{ROOT}", f"-B{build}", "-GNinja", f"-DHRNFAST_SANITIZE={sanitizers}"], check=True
    )
    subprocess.run(["cmake", "--build", build, "-j2"], check=True)
    # Sanitizers from before 2024 cannot start under a new kernel's address randomisation.
    result = subprocess.run(["setarch", "-R", build / "check"], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert re.fullmatch(r"[1-9]\d* cases, 0 mismatches\n", result.stdout)
