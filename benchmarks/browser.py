"""Headless browsers without a network, for the pages' benchmark and tests."""

import shutil

from selenium import webdriver

_SWITCHES = (
    "--headless=new",
    "--no-sandbox",  # it cannot start otherwise as root, as in a container
    "--disable-dev-shm-usage",
    "--disable-background-networking",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--window-size=1400,1000",
)


def start_chromium() -> webdriver.Chrome | None:
    """Returns None unless the system has both programs, so that Selenium downloads neither."""
    browser, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (browser and driver):
        return None
    options = webdriver.ChromeOptions()
    options.binary_location = browser
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    for switch in _SWITCHES:
        options.add_argument(switch)
    return webdriver.Chrome(options, webdriver.ChromeService(driver))


def start_firefox() -> webdriver.Firefox | None:
    """Return None unless the system has both Firefox and geckodriver."""
    browser, driver = shutil.which("firefox-esr"), shutil.which("geckodriver")
    if not (browser and driver):
        return None
    options = webdriver.FirefoxOptions()
    options.binary_location = browser
    for switch in ("--headless", "--width=1400", "--height=1000"):
        options.add_argument(switch)
    options.set_preference("network.dns.disabled", True)
    options.enable_bidi = True  # only WebDriver BiDi makes the page as narrow as a phone
    return webdriver.Firefox(options, webdriver.FirefoxService(driver))
