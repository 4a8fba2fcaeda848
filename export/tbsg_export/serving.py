"""A bundle's requirements.txt, and a wheel of this code that asks for no training library."""

import importlib.metadata
import importlib.resources
import re
from pathlib import Path

from wheel.wheelfile import WheelFile

PACKAGES = ("tbsg", "tbsg_calibration", "tbsg_cli", "tbsg_export", "tbsg_runtime")
SHIPPED = (".py", ".html", ".css", ".js", ".svg")
TRAINING_ONLY = {"huggingface-hub", "matplotlib", "onnx", "open-clip-torch", "scipy", "tensorboard", "torch", "wheel"}


def write_requirements(folder: Path) -> None:
    """Afterwards `pip install -r requirements.txt` gives all that serves, searches or times it, without torch."""
    # No public index can hold a version with a "+", so pip can only take ours from the bundle.
    version = importlib.metadata.version("tbsg").split("+")[0] + "+serving"
    listed = importlib.metadata.requires("tbsg") or []
    needed = [
        requirement
        for requirement in listed
        if "extra ==" not in requirement and re.split(r"[^\w-]", requirement)[0].replace("_", "-") not in TRAINING_ONLY
    ]
    server = [match[1] for each in listed if (match := re.fullmatch(r"(.*); extra == .server.", each))]
    (folder / "wheels").mkdir()
    with WheelFile(folder / f"wheels/tbsg-{version}-py3-none-any.whl", "w") as wheel:
        for root in (Path(str(importlib.resources.files(package))) for package in PACKAGES):
            for file in sorted(each for each in root.rglob("*") if each.suffix in SHIPPED):
                wheel.writestr(file.relative_to(root.parent).as_posix(), file.read_bytes())
        about = f"Metadata-Version: 2.1\nName: tbsg\nVersion: {version}\nRequires-Python: >=3.11\n"
        wheel.writestr(f"{wheel.dist_info_path}/METADATA", about)
        wheel.writestr(
            f"{wheel.dist_info_path}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
        )
        wheel.writestr(f"{wheel.dist_info_path}/entry_points.txt", "[console_scripts]\ntbsg = tbsg_cli.main:main\n")
    lines = [
        "# Serve this bundle without torch: pip install -r requirements.txt",
        "# For an NVIDIA GPU, also: pip install 'onnxruntime-gpu[cuda,cudnn]'",
        "--find-links wheels",
        f"tbsg=={version}",
        *needed,
        "# Only for `tbsg serve`, `index` and `search`:",
        *server,
    ]
    (folder / "requirements.txt").write_text("\n".join(lines) + "\n", encoding="utf-8")
