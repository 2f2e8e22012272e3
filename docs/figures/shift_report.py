"""Draws `shift_report.png`: the top of the demo's report on a real shift.

It needs the `demo` extra, and Chromium or Chrome on the path.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image

from wcgibbs import demo

WIDTH, HEIGHT = 1000, 670


def main(output: Path) -> None:
    browsers = filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"]))
    if (browser := next(browsers, None)) is None:
        sys.exit("This needs Chromium or Chrome on the path.")
    with tempfile.TemporaryDirectory() as folder:
        picture = Path(folder, "page.png")
        reference, new, page = demo._shift_files(Path(folder, "wcgibbs-demo.png"))
        if status := demo._show_shift(reference, new, page):
            sys.exit(status)
        # The page is our own and runs no script, and a container often cannot start the sandbox.
        flags = ["--headless", "--no-sandbox", "--hide-scrollbars", f"--user-data-dir={folder}"]
        flags += ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
        flags += ["--disable-background-networking", "--disable-component-update"]
        flags += [f"--window-size={WIDTH},{2 * HEIGHT}", f"--screenshot={picture}"]
        subprocess.run([browser, *flags, page.as_uri()], check=True, capture_output=True)
        top = Image.open(picture).convert("RGB").crop((0, 0, WIDTH, HEIGHT))
        top.quantize(64, Image.Quantize.FASTOCTREE).save(output, optimize=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).with_suffix(".png"))
