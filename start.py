"""Set up a virtual environment in .venv, then run the demonstration or the tests.

python start.py demo    train, export and serve-bench on the synthetic sample
python start.py test    the test suite; further arguments go to pytest
"""

import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

ROOT = Path(__file__).resolve().parent
ENVIRONMENT = ROOT / ".venv"
PYTHON = Path(sysconfig.get_path("scripts", "venv", {"base": str(ENVIRONMENT)})) / "python"
OLDEST = (3, 12)
TASKS = {
    "demo": [["tbsg", "train"], ["tbsg", "export", "--fp16"], ["tbsg", "serve-bench"]],
    "test": [["pytest", "-n=auto", "--maxprocesses=4", "--dist=loadfile", *sys.argv[2:]]],
}


def usable_python() -> str:
    """This one, or the one in .python-version if this is too old for us or too new for ONNX Runtime."""
    newest = (ROOT / ".python-version").read_text().strip()
    if OLDEST <= sys.version_info[:2] <= tuple(map(int, newest.split("."))):
        return sys.executable
    return shutil.which(f"python{newest}") or sys.exit(f"Install Python {newest}, and run this again.")


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1] not in TASKS:
        sys.exit(__doc__)
    if not ENVIRONMENT.is_dir():
        subprocess.run([usable_python(), "-m", "venv", ENVIRONMENT], cwd=ROOT, check=True)
    print("Installing into .venv. The first time, this downloads a few GB.", file=sys.stderr)
    for command in [["pip", "install", "--quiet", "--editable", ".[dev]"], *TASKS[sys.argv[1]]]:
        if status := subprocess.run([PYTHON, "-m", *command], cwd=ROOT, check=False).returncode:
            sys.exit(status)


if __name__ == "__main__":
    main()
