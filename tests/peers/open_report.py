"""Open a report in headless Chromium, and print what a reader finds there: open_report.py PAGE [SCREENSHOT]."""

import json
import shutil
import sys
import time
from pathlib import Path

from playwright.sync_api import sync_playwright

PAINTED = "new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))"
VIDEOS_LOADED = "[...document.querySelectorAll('video')].every(video => video.readyState >= 2 || video.error)"
FOUND = """() => {
    const all = (selector, within = document) => [...within.querySelectorAll(selector)];
    const texts = (selector, within) => all(selector, within).map(element => element.textContent.trim());
    const chart = figure => [figure.querySelector('figcaption').firstChild.textContent.trim(), {
        points: all('polyline', figure).map(line => line.points.length),
        skips: texts('.skip', figure),
        restarts: texts('.restart', figure),
    }];
    return {
        title: document.title, heading: texts('h1')[0], text: document.body.innerText, scripts: all('script').length,
        charts: Object.fromEntries(all('.chart').map(chart)), reading: texts('output div', all('.chart')[0]),
        videos: all('video').map(video => video.duration), differing: texts('.differing td:first-child'),
        overflows: document.documentElement.scrollWidth > innerWidth,
    };
}"""


def main(file: str, screenshot: str | None = None) -> None:
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1440, "height": 900})
        problems: list[str] = []
        page.on("console", lambda message: problems.append(message.text))
        page.on("pageerror", lambda error: problems.append(str(error)))
        page.on("request", lambda r: None if r.url.startswith(("data:", "file:")) else problems.append(r.url))
        began = time.perf_counter()
        page.goto(Path(file).resolve().as_uri())
        page.evaluate(PAINTED)
        seconds = time.perf_counter() - began
        while not page.evaluate(VIDEOS_LOADED):
            time.sleep(0.1)
        page.locator(".chart svg").first.hover()
        print(json.dumps(page.evaluate(FOUND) | {"problems": problems, "seconds": seconds}))
        if screenshot:
            page.screenshot(path=screenshot, full_page=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
