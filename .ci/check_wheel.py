"""Build the wheel, install it with the newest dependencies, and use its templates, static files and catalogs."""

import json
import os
import re
import socket
import subprocess
import sys
import time
import venv
import zipfile
from contextlib import chdir, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.error import URLError
from urllib.parse import urljoin
from urllib.request import HTTPCookieProcessor, ProxyHandler, build_opener

REPOSITORY_ROOT = Path(__file__).resolve().parents[1]
ISOLATED_ENVIRONMENT = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "LIMNER_"))}
UV_COMMAND = (sys.executable, "-m", "uv")
TIMEOUT_SECONDS = 60
POLL_INTERVAL_SECONDS = 0.1
MIN_ASSET_COUNT = 4


def run_command(*arguments):
    return subprocess.check_output(arguments, env=ISOLATED_ENVIRONMENT, encoding="utf-8")


def install_wheel():
    """Install the wheel into a new virtual environment, and return the path of its `limner` command."""
    venv.create("env")
    run_command(*UV_COMMAND, "build", "--quiet", "--wheel", "--out-dir", ".", REPOSITORY_ROOT)
    (wheel_path,) = Path().glob("*.whl")
    source_root = REPOSITORY_ROOT / "src"
    source_paths = [path for path in (source_root / "limner").rglob("*.*") if "__pycache__" not in path.parts]
    with zipfile.ZipFile(wheel_path) as wheel:
        missing_files = {path.relative_to(source_root).as_posix() for path in source_paths} - set(wheel.namelist())
    assert not missing_files, f"the wheel lacks {missing_files}"
    run_command(*UV_COMMAND, "pip", "install", "--quiet", "--python", "env", wheel_path)
    return Path("env", "Scripts" if sys.platform == "win32" else "bin").resolve() / "limner"


def check_pages(address, sign_in_link, survey_path):
    """Load the console, the API documentation and a survey in Chinese, with their static files."""
    opener = build_opener(ProxyHandler({}), HTTPCookieProcessor())
    opener.addheaders = [("Accept-Language", "zh-CN")]

    def fetch_text(url):
        with opener.open(urljoin(address, url), timeout=TIMEOUT_SECONDS) as response:
            return response.read().decode()

    deadline = time.monotonic() + TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        with suppress(URLError):
            fetch_text("/readyz")
            break
        time.sleep(POLL_INTERVAL_SECONDS)
    console_html = fetch_text(sign_in_link)
    assert "用户" in console_html
    asset_urls = re.findall(r'(?:src|href)="([^"]+\.(?:js|css|svg))\b', console_html + fetch_text("/docs"))
    assert len(asset_urls) >= MIN_ASSET_COUNT
    assert all(map(fetch_text, asset_urls))
    assert "满意" in fetch_text(survey_path)


def main():
    limner = install_wheel()
    demo = json.loads(run_command(limner, "demo", "--events", "5000", "--model", "item-cf", "--json"))
    assert "Plotly" in Path(demo["report"]).read_text("utf-8")
    assert json.loads(run_command(limner, "audience", "消费金额＞100", "--json"))["count"]
    survey_links = run_command(limner, "survey", "draw", "wheel", "-n", "1", "--json")
    survey_path = re.search(r"/survey/[\w-]+", survey_links)[0]
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    serve_command = [limner, "serve", "--port", port, "--json"]
    with subprocess.Popen(serve_command, env=ISOLATED_ENVIRONMENT, stdout=subprocess.PIPE) as service:
        try:
            sign_in_link = json.loads(service.stdout.readline())["console"]
            check_pages(f"http://127.0.0.1:{port}", sign_in_link, survey_path)
        finally:
            service.terminate()
    print("The wheel works.")


if __name__ == "__main__":
    with TemporaryDirectory(ignore_cleanup_errors=True) as working_directory, chdir(working_directory):
        main()
