"""An HTTP client that uses the console as a browser without JavaScript would: through its links and forms."""

import time
from contextlib import contextmanager
from dataclasses import dataclass, field
from html.parser import HTMLParser

import httpx
import pytest

from limner.server.console.app import create_console_app
from limner.server.console.authentication import create_sign_in_link
from tests.support.servers import serve_app

CONSOLE_ADMIN_KEY = "admin-key"

_REQUEST_TIMEOUT_SECONDS = 60
_SECTION_TIMEOUT_SECONDS = 30
_POLL_INTERVAL_SECONDS = 0.05


@dataclass
class HtmlForm:
    """A form, with the pairs of name and value that it would submit unchanged."""

    action: str
    method: str
    fields: list = field(default_factory=list)


class HtmlPage(HTMLParser):
    """A parsed response: its links, forms, tag names, CSS classes and whitespace-normalized text."""

    def __init__(self, response):
        super().__init__()
        self.response = response
        self.status_code = response.status_code
        self.path = response.url.path.removeprefix("/console")
        self.is_loading = "data-loading" in response.text
        self.links = []
        self.forms = []
        self.tags = set()
        self.classes = set()
        self._text_chunks = []
        self._select_name = None
        self._select_field_index = None
        self.feed(response.text)
        self.text = " ".join(" ".join(self._text_chunks).split())

    def handle_starttag(self, tag, attribute_pairs):
        attributes = dict(attribute_pairs)
        self.tags.add(tag)
        self.classes.update((attributes.get("class") or "").split())
        if tag == "a":
            self.links.append(attributes["href"])
        elif tag == "form":
            self.forms.append(
                HtmlForm(attributes.get("action", self.response.url.path), attributes.get("method", "get"))
            )
        elif tag == "input":
            self._add_input(attributes)
        elif tag == "select":
            self._select_name = attributes["name"]
            self._select_field_index = len(self.forms[-1].fields)
        elif tag == "option" and self._select_name:
            self._add_option(attributes)

    def handle_endtag(self, tag):
        if tag == "select":
            self._select_name = None

    def handle_data(self, text):
        self._text_chunks.append(text)

    def find_form(self, path):
        """Return the first form that submits to the console path `path`."""
        return next(form for form in self.forms if form.action == f"/console{path}")

    def _add_input(self, attributes):
        input_type = attributes.get("type")
        if input_type == "file" or (input_type == "checkbox" and "checked" not in attributes):
            return
        default_value = "on" if input_type == "checkbox" else ""
        self.forms[-1].fields.append((attributes["name"], attributes.get("value", default_value)))

    def _add_option(self, attributes):
        """A menu submits its selected option, or else its first."""
        fields = self.forms[-1].fields
        is_first_option = len(fields) == self._select_field_index
        if is_first_option or "selected" in attributes:
            fields[self._select_field_index :] = [(self._select_name, attributes.get("value", ""))]


class ConsoleClient(httpx.Client):
    """A client that signs in with `sign_in_link` when its context is entered."""

    def __init__(self, sign_in_link):
        base_url = httpx.URL(sign_in_link).join("/")
        super().__init__(base_url=base_url, follow_redirects=True, timeout=_REQUEST_TIMEOUT_SECONDS)
        self._sign_in_link = sign_in_link

    def __enter__(self):
        super().__enter__()
        self.get(self._sign_in_link).raise_for_status()
        return self

    def open_page(self, path, /, **query):
        """Return the page at `path`, with or without the console's prefix, once no section is loading."""
        url = httpx.URL(path if path.startswith("/console") else f"/console{path}").copy_merge_params(query)
        while (page := HtmlPage(self.get(url))).is_loading:
            time.sleep(_POLL_INTERVAL_SECONDS)
        return page

    def submit_form(self, form, /, files=None, **overrides):
        """Submit `form` with some fields replaced. Returns an `HtmlPage` for GET, and the response for POST."""
        values_by_name = {}
        for name, value in form.fields:
            values_by_name.setdefault(name, []).append(value)
        values_by_name |= overrides
        if form.method == "get":
            return self.open_page(form.action, **values_by_name)
        return self.post(form.action, data=values_by_name, files=files)

    def crawl_pages(self, *start_urls, **query):
        """Follow links from the home page and `start_urls`, opening one page per path, view and set of parameters."""
        pages_by_kind = {}
        pending_urls = ["/console/", *start_urls]
        for raw_url in pending_urls:
            url = httpx.URL(raw_url)
            page_kind = (url.path, url.params.get("view"), frozenset(url.params) - {"view"})
            if url.path.startswith("/console") and "lang" not in url.params and page_kind not in pages_by_kind:
                page = self.open_page(raw_url, **query)
                pages_by_kind[page_kind] = page
                pending_urls += page.links
        return list(pages_by_kind.values())


@contextmanager
def open_console(workspace):
    """Serve the console of `workspace` in this process, and yield a signed-in client."""
    app = create_console_app(workspace, lambda key: key == CONSOLE_ADMIN_KEY)
    with pytest.MonkeyPatch.context() as patch, serve_app(app) as base_url:
        patch.setattr("limner.server.console.page_request._SECTION_TIMEOUT_SECONDS", _SECTION_TIMEOUT_SECONDS)
        with ConsoleClient(create_sign_in_link(workspace.path, base_url)) as client:
            yield client
