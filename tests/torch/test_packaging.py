import subprocess
import sys


def test_importing_bitlane_does_not_import_torch():
    code = "import sys, bitlane, bitlane.cli; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
