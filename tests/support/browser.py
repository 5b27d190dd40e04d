"""The system's Chromium, headless, and unable to reach anything but this machine."""

import os
from contextlib import contextmanager

from selenium import webdriver

from support.needs import need, program

FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-dev-shm-usage",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--force-prefers-reduced-motion",
    "--window-size=1600,1100",
]


@contextmanager
def chromium(profile):
    need("browser")
    browser, driver = program("chromium"), program("chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = browser
    for flag in [*FLAGS, f"--user-data-dir={profile}", *["--no-sandbox"] * (os.geteuid() == 0)]:
        options.add_argument(flag)
    # Given a driver, Selenium does not go looking for one.
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as session:
        yield session


def text_of(session):
    return session.execute_script("return document.body.innerText")


def click(session, label):
    """Click the last button or link whose label matches this pattern, if there is one that can be clicked yet."""
    return session.execute_script(
        """
        const found = [...document.querySelectorAll("button, a")]
            .findLast((each) => new RegExp(`^${arguments[0]}$`).test(each.innerText.trim()) && !each.disabled);
        found?.click();
        return Boolean(found);
        """,
        label,
    )


def flip_switch(session):
    """Click the page's first switch, if it has one that can be clicked yet."""
    return session.execute_script(
        """
        const found = document.querySelector("[role=switch]:not(:disabled), input[type=checkbox]:not(:disabled)");
        found?.click();
        return Boolean(found);
        """
    )
