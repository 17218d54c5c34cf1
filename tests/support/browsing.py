"""What a page shows in a real browser. Only the full tier installs selenium, so it is imported late."""

import base64
import io

import numpy as np
from PIL import Image

# It would end a script, an attribute and an element, and run code, if it were not kept as text.
MARKUP = "</script><img src=x onerror=\"document.title='ran'\"> & 'é' {{ 7 }}"


def texts(browser, selector):
    script = "return [...document.querySelectorAll(arguments[0])].map(each => each.textContent.trim())"
    return browser.execute_script(script, selector)


def click(browser, selector):
    element = browser.find_element("css selector", selector)
    browser.execute_script("arguments[0].scrollIntoView({block: 'center'})", element)
    element.click()


def press(browser, *names):
    from selenium.webdriver import ActionChains, Keys

    ActionChains(browser).send_keys(*(getattr(Keys, name) for name in names)).perform()


def wait_for(browser, condition):
    from selenium.webdriver.support.wait import WebDriverWait

    WebDriverWait(browser, 30, 0.05).until(lambda _: condition())


def set_width(browser, width):
    """Give the page this many pixels, which may be fewer than a window allows."""
    if browser.name == "firefox":
        size = {"width": width, "height": 844}
        browser.browsing_context.set_viewport(context=browser.current_window_handle, viewport=size)
    else:
        metrics = {"width": width, "height": 844, "deviceScaleFactor": 1, "mobile": False}
        browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)


def images_in(browser, selector):
    """Return the pixels that the browser has decoded for these images."""
    script = """
        const [selector, done] = arguments;
        Promise.all([...document.querySelectorAll(selector)].map(async (image) => {
            await image.decode();
            const canvas = document.createElement("canvas");
            [canvas.width, canvas.height] = [image.naturalWidth, image.naturalHeight];
            canvas.getContext("2d").drawImage(image, 0, 0);
            return canvas.toDataURL().split(",")[1];
        })).then(done, (error) => done([]));
    """
    files = (io.BytesIO(base64.b64decode(each)) for each in browser.execute_async_script(script, selector))
    return [np.asarray(Image.open(file).convert("RGB")) for file in files]


def assert_sound(browser):
    """The page asked for no file but the site's script, raised no error, and ran nothing of the user's."""
    asked = browser.execute_script("return performance.getEntriesByType('resource').map(each => each.name)")
    assert all(name.endswith("/site.js") for name in asked)
    assert browser.get_log("browser") == [] and browser.title != "ran"
